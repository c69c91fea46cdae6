"""Ranks, the messages between them and the collectives built on those."""
