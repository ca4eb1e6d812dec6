"""Strided copies on a device give what NumPy's assignment gives, and touch nothing else."""

import numpy as np
import pytest

from hybrid.runtime.buffers import address
from hybrid.runtime.cuda import copies, toolchain
from hybrid.runtime.cuda.array import DeviceArray, layout_of, moved


def same_view(memory, whole, view):
    layout = layout_of(view.dtype, view.shape, view.strides, True)
    return DeviceArray(layout, memory.address + address(view) - address(whole), memory.device, memory.stream, memory)


def random_view(rng, shape, dtype):
    """An array, and a view of it that has this shape, with gaps, reversals and its axes in any order."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape))
    skips = rng.choice([0, 0, 1], len(shape))
    whole = rng.integers(0, 100, [shape[at] * abs(steps[at]) + skips[at] for at in order]).astype(dtype)
    view = whole.transpose(np.argsort(order))[tuple(slice(skip, None) for skip in skips)]
    return whole, view[tuple(slice(None, None, step) for step in steps)]


def check(gpu, source_whole, source, target_whole, target):
    source_memory, target_memory = moved(source_whole, gpu), moved(target_whole, gpu)
    same_view(target_memory, target_whole, target)[...] = same_view(source_memory, source_whole, source)
    target[...] = source
    np.testing.assert_array_equal(target_memory.to_host(), target_whole)


@pytest.mark.parametrize("shape", [(7,), (37, 41), (3, 1, 5, 6), (70, 3, 3)])
def test_any_two_layouts(gpu, shape):
    rng = np.random.default_rng(sum(shape))
    for dtype in ("uint8", "float16", "int32", "float64"):
        check(gpu, *random_view(rng, shape, dtype), *random_view(rng, shape, dtype))


@pytest.mark.parametrize("columns", [slice(0, 8), slice(2, 10), slice(1, 9), slice(4, 7)])
def test_adjacent_elements_move_together_as_far_as_alignment_allows(gpu, columns):
    whole = np.arange(80, dtype="uint8").reshape(5, 16)
    target = np.zeros_like(whole[:, columns])
    check(gpu, whole, whole[:, columns], target, target)


@pytest.mark.parametrize("shape", [(5, 1), (1, 6), (1, 1)])
def test_broadcast_source(gpu, shape):
    whole, target = np.arange(1, 1 + np.prod(shape), dtype="float32").reshape(shape), np.zeros((5, 6), "float32")
    check(gpu, whole, np.broadcast_to(whole, (5, 6)), target, target)


@pytest.mark.parametrize("source_order", [(0, 1), (1, 0)])
def test_the_kernels_assemble_with_nothing_on_the_stack(source_order):
    pytest.importorskip("cuda.bindings")
    (kernel,) = copies._generated(copies._program(copies._Tiling(4, (32, 32), source_order))).kernels
    assert toolchain.assemble(kernel).stack_bytes == 0
    assert (kernel.shared_bytes > 0) == (source_order == (1, 0))
