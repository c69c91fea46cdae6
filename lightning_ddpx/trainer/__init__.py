"""Everything that knows about Lightning."""
