"""Functions to IR."""
