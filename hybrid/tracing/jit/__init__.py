"""Traces a function of kernels into a graph, and runs that as few compiled programs."""
