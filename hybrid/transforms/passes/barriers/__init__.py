"""Thread loops with barriers, as loops that may run in order. `split.py` is the pass."""
