"""The interceptors of kernel calls: `jit`, `grad`, PyTorch and JAX."""
