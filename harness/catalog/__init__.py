"""From files and folders to jobs. Nothing here runs a user's code."""
