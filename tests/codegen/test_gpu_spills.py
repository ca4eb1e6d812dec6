"""The benchmark's kernels assemble for each generation, and keep their values in registers."""

import pytest

from hybrid.driver.pipeline import build_for_device
from hybrid.planning.targets import NAMED_GPUS
from hybrid.runtime.cuda import toolchain
from tests.support import row_programs

pytest.importorskip("numba_cuda")


@pytest.mark.parametrize("name", row_programs.names("min_plus", "softmax+backward"))
def test_nothing_spills(name):
    spills = {}
    for program in row_programs.programs_of(name):
        for target in ("sm_75", "sm_80", "sm_90"):
            build = build_for_device(program, NAMED_GPUS[target])
            for kernel in build.module.kernels:
                spills[target, kernel.function.name] = toolchain.assemble(kernel, build.capability).spill_bytes
    assert spills and {where: size for where, size in spills.items() if size} == {}
