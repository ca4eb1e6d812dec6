"""Gives constant strides to butterfly networks: FFTs, Hadamard transforms, quantum gates, sums over subsets.

Their strides double from one stage to the next, which no affine analysis can follow. So each stage is written out. A
loop that then picks its pairs by one bit of its variable is split at that bit. Nothing changes its order.

    for q in range(2):                        for i in range(4):
        for i in range(8):                        f(2 * i, 2 * i + 1)
            if i & (1 << q) == 0:             for i in range(2):
                f(i, i | (1 << q))                for low in range(2): f(4 * i + low, 4 * i + low + 2)
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hybrid.analysis.places import Place, loops_on, map_nested, statement_paths
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import Names, clone, replace_each, substitute, transform
from hybrid.ir.traversal import accesses, find, is_arithmetic, jumps, loops_in, node_count, touched, variables, written
from hybrid.transforms.passes.checks import without_proved_checks
from hybrid.transforms.passes.simplify import simplify_block

_MOST_NODES = 10_000  # in all the stages of one loop, which take some seconds to compile
_MOST_STAGES = 32
_LEAST_WORK = 2**15  # iterations, for which that is worth while
_ROUNDS = 3  # of proofs: an index is known once the sums and products in it have lost their checks for overflow
_MOST_BITS = 3  # at which one loop is split
_SHIFTS, _BITWISE = ("lshift", "rshift", "pow"), ("and", "or", "xor")

_Known = dict[ir.Buffer, ir.Const]


def unfold_butterflies(program: ir.Program) -> ir.Program:
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        result, known = list[ir.Stmt](), _Known()
        for stmt in block:
            stages = _stages(stmt, place, dict(known), names) if isinstance(stmt, ir.For | ir.While) else None
            for each in (stmt,) if stages is None else stages:
                split = _split_at_bits(each, place, names) if isinstance(each, ir.For) else (each,)
                result += (map_nested(part, place, visit) for part in split)
            _learn(known, stmt)
        return tuple(result)

    body = visit(program.body, Place(program))
    for _ in range(0 if body == program.body else _ROUNDS):
        body = simplify_block(without_proved_checks(body, Place(program)), Ranges.of(program))
    return replace(program, body=body)


def _is_plain(loop: ir.For) -> bool:
    return loop.kind is ir.LoopKind.SERIAL and not (loop.thread or loop.fixed or jumps(loop.body))


def _learn(known: _Known, stmt: ir.Stmt) -> None:
    for buffer in written((stmt,)) & known.keys():
        del known[buffer]
    match stmt:
        case ir.Store(buffer, (), ir.Const() as value) if buffer.dtype is INT64:
            known[buffer] = value


def _stages(loop: ir.For | ir.While, place: Place, known: _Known, names: Names) -> ir.Block | None:
    """Its iterations written out, if they are few, set the strides of the loops inside, and have work enough."""
    if not (loops_in(loop.body) and _doubles_strides(loop)):
        return None
    most = min(_MOST_STAGES, _MOST_NODES // node_count(loop))
    stages = (
        _counted(loop, most, place, known, names)
        if isinstance(loop, ir.For)
        else _tested(loop, most, place, known, names)
    )
    return stages if stages and _work(place, stages) >= _LEAST_WORK else None


def _counted(loop: ir.For, most: int, place: Place, known: _Known, names: Names) -> ir.Block | None:
    """Where the count is an argument, as many are peeled as the loops inside have bits."""
    if not (_is_plain(loop) and isinstance(loop.start, ir.Const) and is_arithmetic(loop.stop)):
        return None
    longest = max(each.stop.value if isinstance(each.stop, ir.Const) else 1 for each in loops_in(loop.body))
    stop = loop.stop if isinstance(loop.stop, ir.Const) else linear.add(loop.start, int(longest).bit_length() - 1)
    if not 0 < (length := place.ranges.interval(linear.sub(stop, loop.start))[1]) <= most:
        return None
    stages: list[ir.Stmt] = []
    for value in (linear.add(loop.start, turn) for turn in range(length)):
        stage = _folded(clone(substitute(loop.body, {loop.var: value}), names), place, known)
        stages.append(ir.If(build.op("lt", value, loop.stop), stage))
    return simplify_block((*stages, replace(loop, start=stop)), place.ranges)


def _tested(loop: ir.While, most: int, place: Place, known: _Known, names: Names) -> ir.Block | None:
    stages: list[ir.Stmt] = []
    for _ in range(most + 1):
        for stmt in _folded(clone((ir.If(loop.condition, (), (ir.Break(),)), *loop.body), names), place, known):
            if jumps((stmt,)):
                return tuple(stages) if isinstance(stmt, ir.Break) else None
            stages.append(stmt)
    return None


def _folded(stage: ir.Block, place: Place, known: _Known) -> ir.Block:
    """With the scalars that are known put in. What it assigns is learnt."""
    result: list[ir.Stmt] = []
    for stmt in stage:
        changed = () if isinstance(stmt, ir.Store) else written((stmt,))
        usable = {buffer: value for buffer, value in known.items() if buffer not in changed}
        for each in simplify_block((transform(stmt, partial(_constant, usable)),), place.ranges):
            _learn(known, each)
            result.append(each)
    return tuple(result)


def _constant(known: _Known, node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
    match node:
        case ir.Load(buffer):
            return known.get(buffer, node)
        case ir.Op(name, args) if all(isinstance(arg, ir.Const) for arg in args):
            return build.op(name, *args)
        case ir.Check(ir.Const() as value) if build.passes(node) == build.TRUE:
            return value
    return node


def _doubles_strides(loop: ir.For | ir.While) -> bool:
    """Whether an index or a test inside combines a loop variable with a number that each iteration scales."""
    counter = {loop.var} if isinstance(loop, ir.For) else set()
    stores = [stmt for stmt in loop.body if isinstance(stmt, ir.Store) and stmt.buffer.dtype is INT64]
    scaled = set[ir.Buffer]()

    def is_scaled(expr: ir.Expr) -> bool:
        shifts = (op for op in find(expr, ir.Op) if op.name in _SHIFTS)
        return bool(touched(expr) & scaled) or any(variables(op.args[1]) & counter for op in shifts)

    for store in (store for store in stores * 2 if not store.indices):
        scales = any(op.name in ("mul", "floordiv", *_SHIFTS) for op in find(store.value, ir.Op))
        if is_scaled(store.value) or (scales and touched(store.value) == {store.buffer}):
            scaled.add(store.buffer)
    inner = {each.var for each in loops_in(loop.body)}
    ops = (op for op in find(_steering(loop.body), ir.Op) if op.name in ("mul", "floordiv", "mod", *_BITWISE))
    return any(op.dtype is INT64 and variables(op) & inner and is_scaled(op) for op in ops)


def _steering(block: ir.Block) -> list[ir.Expr]:
    """Its indices, tests and starts of loops."""
    indices = [index for access in accesses(block) for index in access.indices]
    return [*indices, *(branch.condition for branch in find(block, ir.If)), *(loop.start for loop in loops_in(block))]


def _work(place: Place, block: list[ir.Stmt] | ir.Block) -> int:
    """Iterations of its innermost loops. One whose length is data counts once."""
    typical, total = Ranges.typical(place.program), 0
    for stmt, path in statement_paths(block):
        if isinstance(stmt, ir.For) and not loops_in(stmt.body):
            ranges = typical.within(*(loops := [*loops_on(place.path + path), stmt]))
            lengths = (ranges.ceiling(linear.extent(loop)) or build.ONE for loop in loops)
            total += math.prod(max(ranges.interval(length)[0], 0) for length in lengths)
    return total


def _split_at_bits(loop: ir.For, place: Place, names: Names) -> ir.Block:
    bits = set(_telling_bits(loop)) if loop.start == build.ZERO and isinstance(loop.stop, ir.Const) else set()
    if not (0 < len(bits) <= _MOST_BITS and _is_plain(loop)) or _work(place, (loop,)) < _LEAST_WORK // _MOST_STAGES:
        return (loop,)
    assert isinstance(loop.stop, ir.Const)
    pairs, left_over = divmod(int(loop.stop.value), 2 * (bit := max(bits)))
    if left_over:
        return (loop,)
    blocks, halves = replace(loop, stop=ir.Const(pairs), hint="", numbering=None), list[ir.Stmt]()
    for is_set in (False, True):
        low = ir.For(ir.Var(names.fresh(f"{loop.name}_low")), build.ZERO, ir.Const(bit), (), span=loop.span)
        body = _with_bit(clone(loop.body, names), loop.var, bit, is_set, low.var)
        halves.append(replace(low, body=body))
    return simplify_block((replace(blocks, body=tuple(halves)),), place.ranges)


def _telling_bits(loop: ir.For) -> Iterator[int]:
    """The bits of its variable that pick a partner or a branch. A test of the lowest is an ordinary remainder."""
    for op in find(_steering(loop.body), ir.Op):
        if (bit := _bit_of(op, loop.var)) and (bit > 1 or op.name != "and" or op.args[0] != loop.var):
            yield bit


def _bit_of(op: ir.Op, var: ir.Var) -> int:
    """The one bit of the variable that the operator tests, sets or flips, or else 0."""
    for a, b in (op.args, op.args[::-1]) if op.name in _BITWISE and is_arithmetic(op) else ():
        match a, b:
            case ir.Var(), ir.Const(int(bit)) if a == var and bit > 0 and bit.bit_count() == 1:
                return bit
            case ir.Op("rshift", (whole, ir.Const(int(by)))), ir.Const(1) if whole == var and op.name == "and":
                return 1 << by if 0 <= by < INT64.size * 8 - 1 else 0
    return 0


def _with_bit(body: ir.Block, var: ir.Var, bit: int, is_set: bool, low: ir.Var) -> ir.Block:
    """The variable then counts blocks of twice the bit, and `low` has the bits below it."""
    high = ir.Var("the block")

    def position(has_bit: bool, below: ir.Expr = low) -> ir.Expr:
        return linear.add(linear.mul(high, 2 * bit), bit * has_bit, below)

    def change(op: ir.Op) -> ir.Expr:
        if not (own := _bit_of(op, var)):
            return op
        if own < bit:  # it is left for the loop over `low`
            part = substitute(op, {var: low})
            return part if op.name == "and" else position(is_set, part)
        if own > bit:
            return op
        if op.name == "and":
            return ir.Const(is_set * (bit if var in op.args else 1))
        return position(op.name == "or" or not is_set)

    return substitute(substitute(replace_each(body, ir.Op, change), {var: position(is_set)}), {high: var})
