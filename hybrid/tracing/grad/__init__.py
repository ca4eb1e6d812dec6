"""Gradients of functions: a tape of kernel calls, over the backward kernels that `hybrid.transforms.autodiff` makes."""
