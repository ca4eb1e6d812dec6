"""The CPU planner."""
