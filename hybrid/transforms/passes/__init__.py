"""Passes that put a frontend's program into the one form that planners expect."""
