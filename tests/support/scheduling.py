"""Runs a scheduled program in each of the ways that could show a wrong schedule, for comparison with the original."""

from dataclasses import replace

import numpy as np

from hybrid.driver import pipeline
from hybrid.frontends.script.source import source_from_text
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import Size, TensorArgument
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.interpreter import interpret
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import substitute, transform
from hybrid.runtime.executable import Executable
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from tests.support.simulating import aligned, module_of, simulate


def prepared(source, arrays, strict, symbolic):
    """The canonical program, and the values of its sizes. Extents that are equal share a size."""
    extents = sorted({extent for array in arrays for extent in array.shape if symbolic and extent >= 2})
    sizes = {extent: Size(number, extent) for number, extent in enumerate(extents)}
    text = source_from_text(source)
    arguments = {
        parameter.arg: TensorArgument(position, DType.of(array.dtype), tuple(sizes.get(n, n) for n in array.shape))
        for position, (parameter, array) in enumerate(zip(text.tree.args.args, arrays, strict=True))
    }
    return run_passes(translate(text, arguments, strict).program, BEFORE_SCHEDULING)


def by_interpreter(program, inputs):
    return interpret(program, inputs, {size.name: value for size, value in program.sizes})


def by_compiler(program, inputs):
    executable = Executable(pipeline.build_scheduled(program, (), program))
    extents = executable.extents([value for _, value in program.sizes])
    outputs = executable.new_outputs(extents)
    for output in outputs:
        output[...] = np.array(77).astype(output.dtype)
    executable.run(inputs + outputs, (), extents)
    return outputs


def by_simulator(program, inputs):
    copies, sizes = [aligned(array) for array in inputs], {size.name: value for size, value in program.sizes}
    outputs = simulate(program, module_of(program, general=True), copies, sizes)
    for array, copy in zip(inputs, copies, strict=True):
        array[...] = copy
    return outputs


def outcome(run, program, arrays):
    """The outputs and inputs, or None after a fault. Where several iterations would fault, any may be first."""
    inputs = [array.copy() for array in arrays]
    try:
        results = run(program, inputs) + inputs
    except (IndexError, ZeroDivisionError, AssertionError, ValueError, OverflowError) as error:
        if 'File "' not in str(error):
            raise
        return None
    return [array.astype(np.float64) if DType.of(array.dtype).is_float else array for array in results]


def with_threads_backwards(program):
    """A race seldom shows on real threads at these sizes, but a parallel loop must also give its answer in reverse."""

    def reverse(node):
        if not (isinstance(node, ir.For) and node.kind in (LoopKind.PARALLEL, *ir.GPU_KINDS)):
            return node
        mirrored = linear.sub(linear.add(node.start, node.stop, -1), node.var)
        return replace(node, body=substitute(node.body, {node.var: mirrored}))

    return replace(program, body=transform(program.body, reverse))
