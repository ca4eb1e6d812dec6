"""Scheduled IR to Python source."""
