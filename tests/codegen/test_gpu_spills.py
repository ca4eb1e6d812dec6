"""The benchmark's kernels assemble for each generation, and keep their values in registers."""

from functools import partial

import numpy as np
import pytest

from hybrid.driver.pipeline import build_for_device
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.generations import H100
from hybrid.planning.targets import NAMED_GPUS
from hybrid.runtime.cuda import toolchain
from tests.support import row_programs
from tests.support.simulating import agrees, module_of

pytest.importorskip("numba_cuda")

from tests.support.emulator.kernels import Emulated


@pytest.mark.parametrize("name", row_programs.names("min_plus", "softmax+backward"))
def test_nothing_spills(name):
    spills = {}
    for program in row_programs.programs_of(name):
        for target in ("sm_75", "sm_80", "sm_90"):
            built = build_for_device(program, NAMED_GPUS[target])
            for kernel in built.module.kernels:
                spills[target, kernel.function.name] = toolchain.assemble(kernel, built.capability).spill_bytes
    assert spills and {where: size for where, size in spills.items() if size} == {}


def test_loops_are_not_unrolled_where_that_would_spill():
    """Written out in full, the second pass would reuse all that the first has loaded. A thread has 64 registers."""
    block, t, i, j = map(ir.Var, "btij")
    threads, terms = ir.Const(1024), ir.Const(80)
    x, y = ir.Buffer("x", FLOAT32, (terms, threads)), ir.Buffer("y", FLOAT32, (threads,))
    first, second = ir.Buffer("first", FLOAT32), ir.Buffer("second", FLOAT32)
    scaled = build.op("mul", ir.Load(x, (j, t)), ir.Load(first))
    body = (
        *(
            each
            for total in (first, second)
            for each in (ir.Allocate(total), ir.Store(total, (), build.const(0, FLOAT32)))
        ),
        ir.For(i, build.ZERO, terms, (ir.Update(first, (), ir.Load(x, (i, t)), "add"),)),
        ir.For(j, build.ZERO, terms, (ir.Update(second, (), scaled, "add"),)),
        ir.Store(y, (t,), ir.Load(second)),
    )
    phase = ir.For(t, build.ZERO, threads, body, ir.LoopKind.THREAD, 1024)
    program = ir.Program(
        "passes", (x,), (y,), (ir.For(block, build.ZERO, build.ONE, (phase,), ir.LoopKind.BLOCK),), strict=True
    )
    (kernel,) = module_of(program).kernels
    assert toolchain._assembled(kernel, toolchain.ptx(kernel), H100).spill_bytes
    binary = toolchain.assemble(kernel)
    assert binary.stack_bytes == 0
    agrees(program, [np.random.default_rng(0).random((80, 1024), "float32")], machine=partial(Emulated, ptx=binary.ptx))
