"""From a task's label files to the rows that are encoded."""
