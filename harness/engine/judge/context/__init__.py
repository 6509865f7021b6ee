"""What an evaluation holds: the card, the reference and the solution's worker."""
