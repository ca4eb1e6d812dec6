"""What the intrinsics of generated source do, in LLVM IR. Only `intrinsics` knows numba."""
