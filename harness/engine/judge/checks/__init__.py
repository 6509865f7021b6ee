"""How a solution is checked."""
