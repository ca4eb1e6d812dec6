"""Keeps the tests for NaN out of a backward pass's products, which they would slow several times over.

Behind a branch, a zero cotangent must give zero even where the other factor is infinite or NaN. A sum without those
tests is either the same or NaN. So it runs first, and only the elements that come out as NaN are summed again:

    for i, k, j:  da[i, k] += dc[i, j] * b[k, j]
    for i, k:
        if isnan(da[i, k]):
            da[i, k] = 0
            for j:  da[i, k] += dc[i, j] * (0 if dc[i, j] == 0 and not isfinite(b[k, j]) else b[k, j])

Where the sum adds to what is already there, its factor is scanned first instead, and chooses one of two versions.
"""

from dataclasses import replace

from hybrid.analysis.bounds import is_always_reached, stays_in_range
from hybrid.analysis.places import Guard, Path, Place, band, loops_on, nested, statement_paths
from hybrid.analysis.regions import stretch_of
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import accesses, bounds_of, is_arithmetic, loops_in, operands, touched, variables, walk
from hybrid.transforms.autodiff.chain_rule import is_element, unguarded


def without_tests(block: ir.Block) -> ir.Block:
    """Of the factors that are elements of tensors."""
    return transform(block, lambda node: factor if (factor := unguarded(node)) and is_element(factor) else node)


def rectangular(place: Place, path: Path) -> Path:
    """A triangle's loops cover the rectangle around it, under guards, so that they can be put in any order."""
    loops, frames = loops_on(path), list[ir.For | Guard]()
    for frame in path:
        if isinstance(frame, ir.For) and variables(operands(frame)) & {loop.var for loop in loops}:
            first, last = (stretch_of(place, bound, loops) for bound in operands(frame))
            if first and last and not touched(operands(frame)):
                within = build.all_of([build.op("le", frame.start, frame.var), build.op("lt", frame.var, frame.stop)])
                frames += replace(frame, start=first.low, stop=last.high), Guard(within)
                continue
        frames.append(frame)
    return tuple(frames)


def only_where_nan(place: Place, nest: ir.Stmt, target: ir.Buffer) -> ir.Block | None:
    """The nest only adds to the target. It needs outer loops that come to each of its elements once."""
    element, *others = {access.indices for access in accesses(nest, target)}
    moving = variables(element) & {loop.var for loop in loops_in((nest,))}
    free = band(nest)[: len(moving)] if isinstance(nest, ir.For) else []
    is_injective = all(any(Linear.of(index).terms.keys() == {loop_var} for index in element) for loop_var in moving)
    if others or touched(element) or not moving or moving != {loop.var for loop in free} or not is_injective:
        return None
    reset = ir.Store(target, element, build.const(0, target.dtype))
    again = ir.If(build.op("isnan", ir.Load(target, element)), (reset, *free[-1].body))
    return nested(free, [again]) if stays_in_range(place.within(*free), [reset]) else None


def scan_of_factors(place: Place, path: Path, body: ir.Block, suspect: ir.Buffer) -> ir.Block | None:
    """Nests that set `suspect` if a factor which the body tests is not finite. Each has only its factor's loops."""
    scans: list[ir.Stmt] = []
    tested = (factor for node in walk(body) if (factor := unguarded(node)) and is_element(factor))
    for factor in dict.fromkeys(tested):
        (load, *others), is_given = accesses(factor), touched(factor) <= set(place.program.inputs)
        if others or not is_arithmetic(load.indices):
            return None
        loops, kept = loops_on(rectangular(place, path) if is_given else path), list[ir.For]()
        for loop in reversed(loops):
            if loop.var in variables([*load.indices, *bounds_of(kept)]):
                kept.insert(0, loop)
        # A temporary may hold nothing where the sum would not have read it.
        is_read = len(loops) == len(path) and not any(inner for _, inner in statement_paths(body))
        is_read = is_read and all(is_always_reached(place.within(*kept), (o,)) for o in loops if o not in kept)
        scan = nested(kept, [ir.Update(suspect, (), build.op("invert", build.op("isfinite", factor)), "or")])
        if not ((is_given or is_read) and stays_in_range(place, scan)):
            return None
        scans += scan
    return tuple(scans)
