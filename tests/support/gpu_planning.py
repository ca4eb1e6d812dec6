"""Plans kernels for a GPU from their shapes alone, and sums up the launches that result."""

from dataclasses import dataclass

from hybrid.frontends.script.source import read_source
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import Size, TensorArgument
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, blocks, find, loops_in
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.planner import plan
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Gpu
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.passes.simplify import simplify

H100 = Gpu()


def for_shapes(function, *arguments, **typical):
    """Each argument is a float32's shape, or a dtype and a shape. A named extent is known only at the call."""
    source, described = read_source(function), {}
    sizes = {name: Size(number, value) for number, (name, value) in enumerate(typical.items())}
    for position, (parameter, argument) in enumerate(zip(source.tree.args.args, arguments, strict=True)):
        dtype, shape = argument if isinstance(argument[-1], tuple) else ("float32", argument)
        extents = tuple(sizes.get(extent, extent) for extent in shape)
        described[parameter.arg] = TensorArgument(position, DType(dtype), extents, None)
    return run_passes(translate(source, described, False).program, BEFORE_SCHEDULING)


@dataclass
class Launch:
    blocks: int
    threads: int
    vectors: set[int]
    tensors: dict[str, list[int]]  # that the block allocates, with their shapes
    atomic: bool
    on_tensor_cores: bool
    host_loops: int


def launches(program, gpu=H100):
    """Fails unless the plan is in block form: nothing outside the launches reads or writes a tensor."""
    planned = simplify(plan(program, gpu).program)
    costs = GpuCosts(Schedule(planned), gpu)

    def visit(block, depth):
        for stmt in block:
            if isinstance(stmt, ir.For) and stmt.kind is LoopKind.BLOCK:
                yield _summary(costs, stmt, depth)
            else:
                assert isinstance(stmt, ir.Allocate | ir.For | ir.If | ir.Assert)
                for inner in blocks(stmt):
                    yield from visit(inner, depth + isinstance(stmt, ir.For))

    return list(visit(planned.body, 0))


def _summary(costs, nest, host_loops):
    loops = loops_in((nest,))
    return Launch(
        blocks=costs.trips(*(loop for loop in loops if loop.kind is LoopKind.BLOCK)),
        threads=max((loop.width for loop in loops if loop.kind is LoopKind.THREAD), default=1),
        vectors={loop.width for loop in loops if loop.kind is LoopKind.VECTOR},
        tensors={each.name: list(map(costs.typical, each.shape)) for each in allocated(nest.body) if each.shape},
        atomic=any(update.atomic for update in find(nest, ir.Update)),
        on_tensor_cores=any(loop.kind is LoopKind.MATRIX for loop in loops),
        host_loops=host_loops,
    )
