"""Before each batch the ranks vote on what comes next, so that all take the same number of steps."""
