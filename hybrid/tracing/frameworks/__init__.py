"""Kernels as native operators of PyTorch and JAX. A framework is imported only by the modules that have its name."""
