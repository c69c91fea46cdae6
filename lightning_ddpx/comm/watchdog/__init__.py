"""Watches the ranks from a thread, so that a fault or a stall is named wherever their main threads are."""
