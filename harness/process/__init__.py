"""Starting, talking to and ending the judges and workers."""
