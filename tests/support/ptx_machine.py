from tests.support.emulator.kernels import Emulated as PtxKernel  # noqa: F401
