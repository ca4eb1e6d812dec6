"""The simulator objects to what a GPU would leave undefined."""

import re
from dataclasses import replace

import numpy as np
import pytest

from hybrid.codegen.cuda import abi
from hybrid.codegen.function import Function, Intrinsic
from hybrid.errors import InternalError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.runtime.cuda.simulator.device import Simulated
from tests.support.block_forms import CASES, built
from tests.support.simulating import aligned, module_of, simulate

INTRINSICS = {
    **{family: Intrinsic(family) for family in ("load", "store", "narrow", "block_index", "sync_block")},
    "thread_index": Intrinsic("thread_index", (64,)),
    "pointer": Intrinsic("pointer", (INT64,)),
    "shared": Intrinsic("shared", (INT64, 0, 64, 512)),
    "alias": Intrinsic("shared", (INT64, 0, 32, 512)),
    "local": Intrinsic("local", (INT64, 2)),
    "load2": Intrinsic("load_wide", (2,)),
    "add": Intrinsic("atomic", ("add",)),
    "sync_8": Intrinsic("sync_team", (8,)),
    "shuffle": Intrinsic("shuffle", (32,)),
}


def run(*lines, blocks=1, threads=64, shared_bytes=512):
    opening = "x, tile, t, b = pointer(address), shared(), thread_index(), block_index()"
    source = "\n    ".join(["def by_hand(address):", opening, *lines])
    x, buffer = aligned(np.arange(64)), ir.Buffer("x", INT64, (ir.Const(64),))
    kernel = abi.Kernel(Function("by_hand", source, INTRINSICS), (buffer,), build.ONE, threads, shared_bytes)
    Simulated(kernel).launch(blocks, [x.ctypes.data])
    return x.tolist()


@pytest.mark.parametrize("name", [name for name, (*_, barriers) in CASES.items() if barriers])
def test_deleting_any_barrier_is_noticed(name):
    program, inputs = built(name)
    module = module_of(program)
    (kernel,) = module.kernels
    source = kernel.function.source
    barriers = list(re.finditer(r"sync_\w+\(\)|any_in_\w+\(False\)", source))
    assert barriers
    for barrier in barriers:
        broken = replace(kernel.function, source=f"{source[: barrier.start()]}False{source[barrier.end() :]}")
        with pytest.raises(InternalError, match="barrier"):
            simulate(program, replace(module, kernels=(replace(kernel, function=broken),)), [*map(aligned, inputs)])


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["store(tile, t, t)", "sync_block()", "store(x, t, load(tile, 63 - t))"], [63 - t for t in range(64)]),
        (["store(tile, t, t)", "sync_8()", "store(x, t, load(tile, t ^ 7))"], [t ^ 7 for t in range(64)]),
        (["store(x, t, shuffle(t, 4))"], [t ^ 4 for t in range(64)]),
        (["add(x, 0, 2)"], [128, *range(1, 64)]),
    ],
)
def test_what_is_defined_runs(lines, expected):
    assert run(*lines) == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["store(tile, t, t)", "load(tile, max(t - 1, 0))"], "race: it reads offset 0, which thread 0 wrote"),
        (["store(x, t, load(x, min(t + 1, 63)))"], "race: it writes offset 1, which thread 0 read"),
        (["store(x, 0, t)"], "race: it writes offset 0, which thread 0 wrote"),
        (["store(tile, t, t)", "sync_block()", "load(tile, 63)", "store(tile, t, 0)"], "race: it writes offset 63"),
        (["add(x, 0, 1)", "load(x, 0)"], "race"),
        (["store(tile, t, t)", "sync_8()", "load(tile, t % 8)"], "race"),
        (["store(tile, t, t)", "shuffle(t, 1)", "load(tile, t ^ 1)"], "race"),
        (["if t < 32:", "    sync_block()"], "thread 32 has diverged"),
        (["if t < 32:", "    sync_block()", "else:", "    sync_block()"], "wait at different places"),
        (["if t % 2:", "    shuffle(t, 1)"], "thread 0 has diverged"),
        (["load(x, t + 1)"], r"thread 63 of block 0, at `load\(x, t \+ 1\)`: offset 64 is out of range"),
        (["store(x, t - 1, 0)"], "offset -1 is out of range"),
        (["store(tile, t + 1, 0)"], "offset 64 is out of range"),
        (["store(local(), 2, 0)"], "out of range"),
        (["load2(x, 63)"], "offset 64 is out of range"),
        (["load2(x, 1)"], "16 bytes at offset 1 is misaligned"),
        (["load(tile, t)"], "uninitialised"),
        (["add(tile, t, 1)"], "uninitialised"),
        (["store(tile, t, t)", "sync_block()", "load(alias(), 0)"], "uninitialised"),
        (["load(local(), 0)"], "uninitialised"),
        (["narrow(2**31 - 63 + t)"], "thread 63.*does not fit in int32"),
    ],
)
def test_what_is_undefined_is_reported(lines, message):
    with pytest.raises(InternalError, match=message):
        run(*lines)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["store(x, t, b)", "sync_block()"], "which another block wrote"),
        (["if b == 0:", "    store(tile, t, t)", "load(tile, t)"], "block 1.*uninitialised"),
    ],
)
def test_blocks_share_nothing(lines, message):
    with pytest.raises(InternalError, match=message):
        run(*lines, blocks=2)


@pytest.mark.parametrize("launch", [{"blocks": 0}, {"blocks": 2**31}, {"threads": 1025}, {"shared_bytes": 232449}])
def test_the_limits_of_cuda(launch):
    with pytest.raises(InternalError, match="CUDA allows"):
        run(**launch)
