"""The GPU planner."""
