"""Kernels as operators of JAX."""
