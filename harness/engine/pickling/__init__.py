"""Carries the caller's own objects to a judge or a worker. Nothing comes back this way."""
