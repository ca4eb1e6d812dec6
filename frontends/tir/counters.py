"""A counter or a size is held in 64 bits, and narrows to its own dtype when it meets data. It must fit there."""

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32, INT64, DType
from hybrid.ir.traversal import find, loops_in, value_operands, variables


def narrowed_variables(block: ir.Block, dtype: DType) -> set[ir.Var]:
    """Those of 64 bits that are converted to this dtype, alone or in a formula."""
    found: set[ir.Var] = set()
    pending = [cast.value for cast in find(block, ir.Cast) if cast.dtype is dtype]
    while pending:
        if (expr := pending.pop()).dtype is INT64:
            found |= {expr} if isinstance(expr, ir.Var) else set()
            pending += value_operands(expr)
    return found


def narrowed_sizes(program: ir.Program) -> set[ir.Var]:
    """The sizes that are used as int32 values, or bound a counter that is."""
    found = narrowed_variables(program.body, INT32)
    for loop in reversed(loops_in(program.body)):
        if loop.var in found:
            found |= variables([loop.start, loop.stop])
    return found & {size for size, _ in program.sizes}


def counter_fits(loop: ir.For, dtype: DType) -> ir.Assert:
    lowest, highest = dtype.limits
    ends = build.op("ge", loop.start, build.const(lowest)), build.op("le", loop.stop, build.const(highest + 1))
    fits = build.op("or", build.op("ge", loop.start, loop.stop), build.all_of(ends))
    fault = ir.Fault(OverflowError, f"a loop counts past the range of its {dtype} counter", 'Give it dtype="int64".')
    return ir.Assert(fits, fault, span=loop.span)
