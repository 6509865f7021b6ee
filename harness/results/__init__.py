"""What an evaluation leaves behind, and the pure functions that rank and score it."""
