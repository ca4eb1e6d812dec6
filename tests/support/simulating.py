"""Runs programs in block form on the simulator, without the runtime, and compares them with the IR interpreter."""

import numpy as np

from hybrid.codegen.cuda import abi
from hybrid.codegen.cuda.generate import generate
from hybrid.ir.generations import H100
from hybrid.ir.interpreter import evaluate, interpret
from hybrid.runtime.cuda.simulator.device import Simulated
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes


def module_of(program, general=False, capability=H100):
    return generate(run_passes(program, AFTER_SCHEDULING), general, capability)


def aligned(array, skew=0):
    """A copy that starts `skew` cells past a multiple of 16 bytes."""
    space = np.empty(array.nbytes + 16 + skew * array.itemsize, np.uint8)
    start = -space.ctypes.data % 16 + skew * array.itemsize
    copy = space[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class OnSimulator(Simulated):
    """A `machine`, as the emulator's `Emulated` is: it takes arrays for buffers."""

    def launch(self, blocks, arguments, only=None):
        super().launch(blocks, [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments], only)


def simulate(program, module, inputs, values=None, machine=OnSimulator, **options):
    """Gives the outputs. Inputs are used where they lie."""
    values = values or {}
    arrays = dict(zip(program.inputs, inputs, strict=True))
    for buffer in (*program.outputs, *module.temporaries):
        shape = [evaluate(extent, values) for extent in buffer.shape]
        arrays[buffer] = aligned(np.full(shape, 77, buffer.dtype.numpy))
    arrays[abi.STATUS] = np.zeros(len(abi.Status), np.int64)
    assert evaluate(module.requires, values)
    kernels = [machine(kernel) for kernel in module.kernels]
    for number, blocks, arguments in module.launches(values):
        kernels[number].launch(blocks, [arrays.get(each, each) for each in arguments], **options)
    if error := module.error(arrays[abi.STATUS]):
        raise error
    return [arrays[buffer] for buffer in program.outputs]


def run_simulated(program, *inputs, machine=OnSimulator):
    return simulate(program, module_of(program), [aligned(array) for array in inputs], machine=machine)


def agrees(program, inputs, values=None, general=False, tolerance=1e-5, machine=OnSimulator):
    """Checks the outputs and the inputs afterwards, and gives the module."""
    module = module_of(program, general)
    ours, theirs = [aligned(array, skew=general) for array in inputs], [array.copy() for array in inputs]
    ours += simulate(program, module, ours[:], values, machine=machine)
    theirs += interpret(program, theirs[:], values)
    for got, expected in zip(ours, theirs, strict=True):
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, expected)
        else:
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
    return module
