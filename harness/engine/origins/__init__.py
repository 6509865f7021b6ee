"""Where a call's results come from: PyTorch's operators, or other code. One path for reference and solution."""
