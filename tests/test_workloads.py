"""The benchmark's kernels are right: as plain Python, at full size, under forced tiling, and on narrower processors."""

import platform

import pytest

import hybrid
from benchmarks.tables.core import CORE
from benchmarks.tables.further import FURTHER
from tests.support.stages import TINY, run_planned, translated

ROWS = CORE | FURTHER


@pytest.mark.parametrize("name", ROWS)
def test_small(name):
    work = ROWS[name]
    inputs = work.inputs(small=True)
    assert work.error(hybrid.kernel(work.kernel).interpret(*inputs), inputs) < 1
    assert work.error(run_planned(translated(work.kernel, *inputs), TINY, *inputs)[0], inputs) < 1


@pytest.mark.parametrize("name", ROWS)
def test_full_size(name):
    work = ROWS[name]
    inputs = work.inputs()
    result = hybrid.kernel(work.kernel)(*inputs)
    assert result.dtype == work.dtype
    assert work.error(result, inputs) < 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("cpu", "registers"), [("haswell", "xmm ymm"), ("x86-64", "xmm")])
def test_narrower_processor(run_python, cpu, registers):
    program = """
        import re, hybrid
        from benchmarks.tables.core import CORE
        from hybrid.runtime import host, native
        from hybrid.driver import pipeline
        from tests.support.stages import translated

        for work in CORE.values():
            inputs = work.inputs(small=True)
            assert work.error(hybrid.kernel(work.kernel)(*inputs), inputs) < 1, work
        work = CORE["matmul"]
        build = pipeline.build(translated(work.kernel, *work.inputs()), host.machine())
        print(*sorted(set(re.findall("[xyz]mm", native.assembly(build.module.functions)))))
    """
    assert run_python(program, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="") == registers
