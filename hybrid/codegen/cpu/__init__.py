"""Source for numba, and the intrinsics that it calls."""
