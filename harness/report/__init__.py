"""Records as a CSV, a leaderboard and a table."""
