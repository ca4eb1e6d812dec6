"""Reverse-mode differentiation, from one program of the loop IR to another. Start at `backward.py`."""
