"""How a solution is timed."""
