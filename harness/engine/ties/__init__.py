"""The discrete choices in a reference's forward, and which of them rounding could flip."""
