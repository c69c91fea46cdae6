"""Keeps replicas identical: gradient averaging, the wrapper and synchronised batch norm."""
