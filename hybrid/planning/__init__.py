"""Checked loop rewrites, and the planners that choose among them."""
