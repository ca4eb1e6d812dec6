"""Takes a kernel through the compiler a stage at a time, so that tests can compare the stages."""

from unittest import mock

import numpy as np

import hybrid
from hybrid.dispatch.kernel import bind
from hybrid.driver import pipeline
from hybrid.ir.interpreter import interpret
from hybrid.planning.targets import Gpu, Machine
from hybrid.runtime import host, native
from hybrid.runtime.executable import Executable
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.passes.summation.chains import Limit, Limits

# Makes the planner tile, pack and use threads at sizes that plain Python can check.
TINY = Machine(vector_bytes=16, vector_registers=16, l1_bytes=256, l2_bytes=1024, threads=3, launch_cycles=1)
TINY_GPU = Gpu(multiprocessors=1, warp=4, block_threads=16, shared_bytes=8192, thread_bytes=64, scratch_bytes=4096)
SHORT_CHAINS = Limits(Limit(4, 2, 2), Limit(4, 4, 2), Limit(8, 4), scattered_terms=16, terms_for_each_element=1)
HOST = host.machine()
_OBJECT_CODE = {}


def translated(function, *args, strict=False):
    """The frontend's program. Scalar arguments become constants."""
    call = bind(hybrid.kernel(function, strict=strict, func_type="hybrid"), args)
    return call.operation.translate(call.leaves, range(len(call.leaves)), in_place=True).program


def canonical(function, *args, strict=False):
    """The program as the planner receives it."""
    return run_passes(translated(function, *args, strict=strict), BEFORE_SCHEDULING)


def interpreted(program, *arrays):
    """The outputs, and then the inputs as the program left them. The arrays themselves are not changed."""
    inputs = [array.copy() for array in arrays]
    return interpret(program, inputs) + inputs


def run_build(build, *arrays):
    """Like `interpreted`, for compiled code and C-contiguous arrays. Outputs start as junk, to show unwritten cells."""
    executable = Executable(build)
    extents = executable.extents()
    inputs, outputs = [array.copy() for array in arrays], executable.new_outputs(extents)
    for output in outputs:
        output[...] = np.array(77).astype(output.dtype)
    executable.run(inputs + outputs, (), extents)
    return outputs + inputs


def _build_sharing_code(program, machine):
    """Tests often reach the same source by different ways, and compiling it is most of their time."""
    object_code = native.object_code

    def shared(functions):
        if (key := repr((functions, native.target()))) not in _OBJECT_CODE:
            _OBJECT_CODE[key] = object_code(functions)
        return _OBJECT_CODE[key]

    with mock.patch.object(native, "object_code", shared):
        return pipeline.build(program, machine)


def run_planned(program, machine, *arrays):
    """Plans a frontend's program for a machine, and runs it on this one."""
    return run_build(_build_sharing_code(program, machine), *arrays)


def run_scheduled(scheduled, *arrays):
    """Compiles and runs a program with the schedule that it already has."""
    return run_build(pipeline.build_scheduled(scheduled, (), scheduled), *arrays)
