"""Turns the C++ and CUDA sources of a solution into a loaded extension: quickly, once, and as stock torch would."""
