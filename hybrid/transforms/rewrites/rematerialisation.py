"""The rewrite that computes a row's elements again where they are read, so that the row need not be kept."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hybrid.analysis.liveness import reads_old_contents
from hybrid.analysis.places import Place
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, clone, map_blocks, redirect, substitute, without_buffers
from hybrid.ir.traversal import accesses, allocated, is_arithmetic, loops_in, results_of, touched, variables, written
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites.step import Step, edit_block


@dataclass(frozen=True)
class Rematerialise(Step):
    """Each iteration of the loop makes one element of a tensor. The later loops over those elements make their own.

        for j in range(n):                      for j in range(n):
            s[j] = score(j)                         one = score(j)
            top max= s[j]                           top max= one
        for j in range(n):                      for j in range(n):
            total += exp(s[j] - top)                other = score(j)
                                                    total += exp(other - top)

    The first later loop that writes the tensor stores the elements after all. With no such loop, it is a temporary.
    """

    buffer: str
    summary = "compute the elements of {buffer} that {loop} makes again where they are read"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        recipe, names = self._recipe(loop, place), Names(program)
        row = recipe.element.buffer

        def rewritten(block: ir.Block, at: int) -> ir.Block:
            users = [number for number, stmt in enumerate(block) if number > at and row in touched(stmt)]
            writer = next((number for number in users if row in written((block[number],))), None)
            if not users or (writer is None and ir.Allocate(row) not in block):
                raise self.refusal("it is needed after its last reader, or has none", loop)
            last = users[-1] if writer is None else writer
            stretch = block[at : last + 1]
            if changed := recipe.inputs & written(stretch):
                raise self.refusal(f"{min(each.name for each in changed)} changes before the last read", loop)
            if traversal.jumps(stretch) or traversal.calls_out(stretch):
                raise self.refusal("a jump or a call comes before the last read", loop)
            first = replace(loop, body=recipe.on_scalar(loop.body, names))
            keeps_first = results_of(first.body) or traversal.may_fault(first)
            is_new = ir.Allocate(row) in block and row not in touched(block[:at])
            later = [*self._reading(recipe, block[at + 1 : last + (writer is None)], names, is_new)]
            if writer is not None:
                later.append(recipe.storing(self._over_the_row(recipe, block[writer]), names))
            result = (*block[:at], *([first] if keeps_first else []), *later, *block[last + 1 :])
            return without_unread(result, {row} & allocated(block))

        return edit_block(program, self.loop, rewritten)

    def _recipe(self, loop: ir.For, place: Place) -> "_Recipe":
        row = next((each for each in results_of(loop.body) if each.name == self.buffer), None)
        elements = {use.indices for use in accesses(loop.body, row)} if row else set()
        if row is None or len(elements) != 1 or not is_arithmetic((*min(elements), loop.start, loop.stop)):
            raise self.refusal("its iterations do not each write one element that no data chooses", loop)
        element = ir.Load(row, elements.pop())
        steps_along = any(linear.slope(index, loop.var) in (ir.Const(1), ir.Const(-1)) for index in element.indices)
        if not steps_along or variables(element) & traversal.vars_of(loops_in(loop.body)):
            raise self.refusal("its iterations do not each have an element of their own", loop)
        others = set(results_of(loop.body)) - {row}
        work = _without_empty(without_unread(without_buffers(loop.body, others), allocated(loop.body)))
        if touched(work) & others:
            raise self.refusal("an element depends on what else the loop leaves behind", loop)
        scalar = ir.Buffer("", row.dtype)
        read_back = (*redirect(work, row, scalar, lambda _: ()), ir.If(ir.Load(scalar), ()))
        if reads_old_contents(place.within(loop), read_back, scalar):
            raise self.refusal("an element may keep something of its old value", loop)
        return _Recipe(loop, element, work)

    def _over_the_row(self, recipe: "_Recipe", stmt: ir.Stmt) -> ir.For:
        if not (isinstance(stmt, ir.For) and recipe.suits(stmt)):
            raise self.refusal("it is used outside a loop over the same elements", recipe.loop)
        if any(each.kind is not ir.LoopKind.SERIAL for each in loops_in((stmt,))) or traversal.jumps(stmt.body):
            raise self.refusal(f"{stmt.name} has a kind already, or may be left early", recipe.loop)
        return stmt

    def _reading(self, recipe: "_Recipe", block: ir.Block, names: Names, is_new: bool) -> Iterator[ir.Stmt]:
        """`is_new` says that the loop made every element that can be read."""
        row = recipe.element.buffer
        for stmt in block:
            is_frame = isinstance(stmt, ir.If) or (isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.SERIAL)
            if row not in touched(stmt):
                yield stmt
            elif is_new and isinstance(stmt, ir.Store | ir.Update) and (alone := recipe.for_one_read(stmt, names)):
                yield from alone
            elif is_frame and not recipe.suits(stmt) and row not in touched(traversal.operands(stmt)):
                yield map_blocks(stmt, lambda inner: tuple(self._reading(recipe, inner, names, is_new)))
            else:
                reader = self._over_the_row(recipe, stmt)
                yield replace(reader, body=recipe.on_scalar(recipe.made_at(reader.var, names) + reader.body, names))


@dataclass(frozen=True)
class _Recipe:
    loop: ir.For
    element: ir.Load
    work: ir.Block  # the statements of an iteration that its element depends on

    @property
    def inputs(self) -> set[ir.Buffer]:
        return touched(self.work) - allocated(self.work) - {self.element.buffer}

    def suits(self, stmt: ir.Stmt) -> bool:
        """Whether it is a loop whose iterations use the same elements."""
        if not isinstance(stmt, ir.For) or (stmt.start, stmt.stop) != (self.loop.start, self.loop.stop):
            return False
        own = substitute(self.element.indices, {self.loop.var: stmt.var})
        return all(use.indices == own for use in accesses(stmt, self.element.buffer))

    def made_at(self, position: ir.Expr, names: Names) -> ir.Block:
        return clone(substitute(self.work, {self.loop.var: position}), names)

    def on_scalar(self, block: ir.Block, names: Names) -> ir.Block:
        row = self.element.buffer
        scalar = ir.Buffer(names.fresh(f"{row.name}_one"), row.dtype)
        return ir.Allocate(scalar), *redirect(block, row, scalar, lambda _: ())

    def storing(self, writer: ir.For, names: Names) -> ir.For:
        """A loop that changes the elements makes each first, and stores it once."""
        body = self.on_scalar(self.made_at(writer.var, names) + writer.body, names)
        element, scalar = substitute(self.element, {self.loop.var: writer.var}), traversal.find(body, ir.Allocate)[0]
        return replace(writer, body=(*body, ir.Store(element.buffer, element.indices, ir.Load(scalar.buffer))))

    def for_one_read(self, stmt: ir.Stmt, names: Names) -> ir.Block | None:
        """A statement that reads a single element makes it first, if it is one of the loop's."""
        loop, (read, *others) = self.loop, {use.indices for use in accesses(stmt, self.element.buffer)}
        if (
            others
            or len(read) > 1
            or linear.slope(self.element.indices[0], loop.var) != build.ONE
            or not is_arithmetic(read)
        ):
            return None
        position = linear.sub(read[0], linear.sub(self.element.indices[0], loop.var))
        exists = build.op("and", build.op("le", loop.start, position), build.op("lt", position, loop.stop))
        nothing = ir.Store(self.element.buffer, read, build.const(0, self.element.dtype))
        return self.on_scalar((nothing, ir.If(exists, self.made_at(position, names)), stmt), names)


def _without_empty(block: ir.Block) -> ir.Block:
    """Without the loops and branches that have nothing left to do."""
    inner = (map_blocks(stmt, _without_empty) for stmt in block)
    return tuple(stmt for stmt in inner if not isinstance(stmt, ir.For | ir.If) or any(traversal.blocks(stmt)))
