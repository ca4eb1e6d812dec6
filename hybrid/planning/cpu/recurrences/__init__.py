"""Nests with a true dependence, and the independent work that can be found beside it."""
