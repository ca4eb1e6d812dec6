"""Runs builds, and never plans them: loading, threads, memory and devices."""
