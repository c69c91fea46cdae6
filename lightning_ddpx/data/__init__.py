"""Deals samples to the ranks, and keeps ranks with different amounts of data in step."""
