"""Tables and optimizer state that are split between the ranks."""
