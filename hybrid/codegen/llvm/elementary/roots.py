"""The reciprocal square root."""

from hybrid.codegen.llvm.elementary import avx512
from hybrid.codegen.llvm.elementary.lanes import SINGLE, Lanes, where


def rsqrt(x: Lanes) -> Lanes:
    """Where there is a 14-bit estimate, Newton's method is several times quicker than a root and a division."""
    if "avx512f" not in x.features:
        return x.like(1.0) / x.sqrt()
    root = estimate = avx512.reciprocal_root(x)
    for _ in range(1 if x.format is SINGLE else 2):
        error = (-(x * root)).mul_add(root, 1.0)
        root = (root * 0.5).mul_add(error, root)
    return where(root.equals(root), root, estimate)  # a step makes NaN of 0 and infinity, whose estimates are exact
