"""Kernels for a real model: `capture` makes problems of its layers, and `apply` puts solutions back into it."""
