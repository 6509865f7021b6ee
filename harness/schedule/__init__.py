"""Which job is built and judged where, and when."""
