"""The array library: NumPy's functions, each written once in the kernel language.

A kernel inlines them. Tensor's methods, NumPy's protocols and `ops` call them as kernels. To add one, write it in the
module for its kind under `@implements`. It may use the others by their NumPy names, and `primitives` and `axes`.
"""
