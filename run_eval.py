#!/usr/bin/env python3
"""Checks and times the solutions, and writes the leaderboard. Try --help."""

from harness.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
