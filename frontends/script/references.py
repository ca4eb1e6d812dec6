"""Variables that name one thing or another, by the path taken: buffers that swap, a moving view, a tensor or None.

Where paths meet, a tag records which of a few *configurations* the variables are in. A statement that reads one of them
is then translated once for each, under a test of the tag. So nothing is copied, and each copy of a loop nest sees
plain tensors. Views that differ only in where they lie share a configuration, with their offsets in scalars.

    old, new = new, old        if tag == 0: for i: b[i] = f(a[i - 1], a[i + 1])
    for i: new[i] = ...        else:        for i: a[i] = f(b[i - 1], b[i + 1])
"""

import ast
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, cast

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.errors import Span
from hybrid.frontends.arrays.lists import LIST_METHODS
from hybrid.frontends.limits import MOST_CONFIGURATIONS
from hybrid.frontends.script import empty_lists, lists, tensors, views
from hybrid.frontends.script.carried import is_sole_owner, move_home
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.frame import UNSET, Binding, Bindings, Closure
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.storage import Way
from hybrid.frontends.script.trees import Definition
from hybrid.frontends.script.values import (
    Choice,
    Complex,
    Elementwise,
    Growing,
    Refusal,
    Static,
    Stretch,
    Unknown,
    Value,
    View,
    is_list,
    nested,
)
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import allocated

PICKED = "item picked"  # it starts the name of a variable for `items[k]`, where `k` is data
Known = Mapping[ir.Buffer, Sequence[int]]  # the values that some tags can have
Option = Value | Unknown
Configuration = dict[str, Option]


class Case(NamedTuple):
    condition: ir.Expr
    known: Known
    bindings: Bindings
    names: frozenset[str]  # of the variables that it decides


def cases(context: Context, node: ast.AST, ignored: Collection[str] = ()) -> list[Case]:
    """Those of one of the tags behind the variables that some syntax reads, if there is any."""
    bindings = context.frame.bindings
    names = [name for name, binding in bindings.items() if isinstance(binding.value, Choice)]
    read = _names_read(node, bindings) - {*ignored} if names else set()
    return _cases(context, bindings, [name for name in names if _whole(name) in read or name.startswith(PICKED)], {})


def _cases(context: Context, bindings: Bindings, names: Collection[str], known: Known) -> list[Case]:
    """Each condition takes the earlier ones to have failed."""
    choices = {name: value for name in sorted(names) if isinstance(value := bindings.get(name, UNSET).value, Choice)}
    if not choices:
        return []
    tag, count = next((choice.tag, len(choice.options)) for choice in choices.values())
    own = {name: choice.options for name, choice in choices.items() if choice.tag is tag}
    left, found = [*known.get(tag, range(count))], []
    while left:
        numbers = [n for n in left if all(options[n] == options[left[0]] for options in own.values())]
        chosen = {name: _chosen(context, bindings[name], options[left[0]]) for name, options in own.items()}
        # An inequality leaves the analyses one convex set for the later cases, where `==` would leave them two.
        tests = [("le", numbers[-1])] if numbers == left[: len(numbers)] else [("eq", number) for number in numbers]
        condition = reduce(partial(build.op, "or"), (build.op(op, ir.Load(tag), ir.Const(n)) for op, n in tests))
        found.append(Case(condition, {tag: numbers}, bindings | chosen, frozenset(own)))
        left = [number for number in left if number not in numbers]
    return found


def branch(cases: Sequence[Case], blocks: Sequence[ir.Block], span: Span | None) -> ir.Block:
    block = blocks[-1]
    for case, then in zip(cases[-2::-1], blocks[-2::-1], strict=True):
        block = (ir.If(case.condition, then, block, span=span),)
    return block


def _whole(name: str) -> str:
    """The tuple that a variable may hold an item of."""
    return name.partition("[")[0]


def _names_read(node: ast.AST, bindings: Bindings) -> set[str]:
    """Also by the functions that it defines or names."""
    names, pending = set[str](), [node]
    for root in pending:
        for each in ast.walk(root):
            if isinstance(each, Definition):
                pending.append(each.tree)
            elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load) and each.id not in names:
                names.add(each.id)
                closures = (getattr(value, "value", None) for value in nested([bindings.get(each.id, UNSET).value]))
                pending += [closure.definition.tree for closure in closures if isinstance(closure, Closure)]
    return names


def _chosen(context: Context, binding: Binding, option: Option | Choice) -> Binding:
    is_number = option in (Unknown.STORED, Unknown.PERHAPS_STORED)
    reaching = context.storage.scalars_among(binding.assignments) if is_number else binding.assignments
    return replace(binding, value=option, assignments=reaching)


def either_array(context: Context, arrays: Sequence[View | Elementwise], blocks: Sequence[list[ir.Stmt]]) -> Value:
    """A copy of the one that is chosen."""
    writer, dtype = context.writer, tensors.dtype_of(context, arrays[0])
    rooms = zip(*(tensors.room_of(context, array) for array in arrays), strict=True)
    room = tuple(one if one == other else build.op("max", one, other) for one, other in rooms)
    whole = tensors.uninitialised(context, room, dtype)
    extents = zip(*(array.shape for array in arrays), strict=True)
    slots = [
        None if one == other and context.is_size(one) else writer.scalar("extent", INT64) for one, other in extents
    ]
    shape = tuple(ir.Load(slot) if slot else extent for slot, extent in zip(slots, arrays[0].shape, strict=True))
    for array, block in zip(arrays, blocks, strict=True):
        with writer.nested() as steps, context.sharing.unseen():
            empty_lists.require_items(context, array)
            own = tuple(map(writer.keep, array.shape))
            tensors.store(context, View.corner(whole.buffer, own, whole.is_complex), array)
            writer.emit(*(ir.Store(slot, (), extent) for slot, extent in zip(slots, own, strict=True) if slot))
        block += steps
    for slot in filter(None, slots):
        writer.note_data(slot)
        context.integers.note(slot, (0, LARGEST_SIZE), 0)
    writer.note_room(shape, room)
    chosen, made = (
        View.corner(whole.buffer, shape, whole.is_complex),
        {*allocated(blocks[0]), *allocated(blocks[1])},
    )
    for array in arrays:
        if isinstance(array, View) and array.buffer not in made:
            chosen = views.standing_for(context, chosen, array)
    return chosen


def choice_between(context: Context, values: Sequence[Value], blocks: Sequence[list[ir.Stmt]]) -> Choice:
    """Each value is that of one arm of a branch, to which this adds."""
    writer, tag, options = context.writer, context.writer.scalar("which", INT64), list[Option]()
    for value, block in zip(values, blocks, strict=True):
        with writer.nested() as steps:
            own = ir.Load(value.tag) if isinstance(value, Choice) else build.ZERO
            writer.emit(ir.Store(tag, (), linear.add(own, len(options))))
            options += value.options if isinstance(value, Choice) else [writer.freeze(value)]
        block[:] = hoisted(context, [*block, *steps])
    return Choice(tag, tuple(options))


def hoisted(context: Context, block: Sequence[ir.Stmt]) -> ir.Block:
    """An arm without its allocations, which are emitted here so that what it makes can be named after it."""
    context.writer.emit(*(stmt for stmt in block if isinstance(stmt, ir.Allocate)))
    return tuple(stmt for stmt in block if not isinstance(stmt, ir.Allocate))


def _is_unset(context: Context, binding: Binding) -> bool:
    return binding.value is Unknown.PERHAPS_STORED and not context.storage.scalars_among(binding.assignments)


class Join:
    """The configurations that some variables have where the ways out of one block meet."""

    def __init__(self, context: Context, names: Collection[str], loop: int | None = None) -> None:
        """`loop` numbers the block, unless it is a branch."""
        self._context, self.names = context, sorted(names)
        self._loop, self._depth = loop, context.integers.depth - 1
        self._lists: dict[str, Growing] = {}
        self._tag = context.writer.scalar("which", INT64)
        self._first_write = len(context.sharing.writes)
        self._known_tensors = len(context.writer.tensors)
        self._configurations: list[dict[str, Hashable]] = []  # each names an option
        self._options: dict[Hashable, Option] = {}
        self._slots: dict[Hashable, dict[int, ir.Buffer]] = {}  # for a view, the scalars behind the numbers that vary
        self._homes: dict[Hashable, View] = {}  # for the tensors that a loop's body makes
        self._left: list[dict[str, Hashable]] = []  # those in which the block has been left
        self._peeled = context.frame.kept_by(Way.PEELED, names)
        self._sole_owners = {name for name in names if is_sole_owner(context, name)}
        self._unset: set[str] = set()
        self.preamble: list[ir.Stmt] = [ir.Store(self._tag, (), build.ZERO)]  # what must come before the block
        self.changes = 0  # a `leave` that was made before the last change is out of date

    def bindings(self, bindings: Bindings, has_run: bool = False) -> Bindings:
        """As they are where the paths meet. After a loop that `has_run`, they are not as they came in."""
        result = dict(bindings)
        for name in self.names:
            found = [each.get(name) if each in self._left or not has_run else None for each in self._configurations]
            keys = [key or next(filter(None, found), None) for key in found]
            options = tuple(self._options[key] if key else Unknown.PERHAPS_STORED for key in keys)
            value = options[0] if all(key == keys[0] for key in keys) else Choice(self._tag, options)
            binding = replace(bindings.get(name, UNSET), may_be_unset=name in self._unset)
            result[name] = _chosen(self._context, binding, value)
        return result

    def leave(self, bindings: Bindings, is_entry: bool = False, known: Known | None = None) -> Bindings:
        """Records which configuration these bindings are in. Some tags may be `known` to have only some values."""
        context = self._context
        self._unset |= {
            name
            for name in self.names
            if (each := bindings.get(name, UNSET)).may_be_unset or _is_unset(self._context, each)
        }
        if not (own := _cases(context, bindings, self.names, known or {})):
            found = {name: bindings.get(name, UNSET) for name in self.names}
            self._enter({name: each.value for name, each in found.items() if not _is_unset(context, each)}, is_entry)
            return bindings
        blocks = []
        for case in own:
            with context.writer.nested() as steps:
                self.leave(case.bindings, is_entry, known)
            blocks.append(tuple(steps))
        context.writer.emit(*branch(own, blocks, context.span))
        return bindings

    def _enter(self, configuration: Configuration, is_entry: bool) -> None:
        context, writer = self._context, self._context.writer
        if self._loop is not None:
            configuration = self._copied_home(configuration, is_entry)
            configuration = configuration if is_entry else self._lists_copied_home(configuration)
        keys = {name: self._key(name, option, is_entry) for name, option in configuration.items()}
        # A variable that is unset here can be taken for anything, since it is never read.
        fitting = (
            number
            for number, each in enumerate(self._configurations)
            if all(each.get(n, k) == k for n, k in keys.items())
        )
        if (number := next(fitting, len(self._configurations))) == len(self._configurations):
            if number == MOST_CONFIGURATIONS:
                problem = (
                    f"{', '.join(f'`{name}`' for name in self.names)} can name over {number} different things here"
                )
                raise Refusal(problem, "Keep the tensors in one, with a first axis that says which.")
            self._configurations.append({})
        self.changes += not keys.items() <= self._configurations[number].items()
        self._configurations[number] |= keys
        self._left += [] if is_entry else [self._configurations[number]]
        moves: list[tuple[ir.Buffer, ir.Expr]] = [(self._tag, ir.Const(number))]
        for name, key in keys.items():
            if isinstance(view := configuration[name], View):
                moves += [(slot, writer.keep(_numbers(view)[at])) for at, slot in self._slots[key].items()]
        writer.emit(*(ir.Store(slot, (), value, span=context.span) for slot, value in moves))

    def _key(self, name: str, option: Option, is_entry: bool) -> Hashable:
        """What names the option, which is widened if need be."""
        is_stable = is_entry or self._loop is None
        if isinstance(option, View):
            return self._key_of_view(name, option, is_stable)
        option = Unknown.STORED if isinstance(option, Scalar | Complex) else option
        key = next((key for key, known in self._options.items() if known == option), (name, len(self._options)))
        if key not in self._options and not (is_stable or isinstance(option, Unknown) or _is_constant(option)):
            return self._key(name, Unknown.AMBIGUOUS, is_entry)  # which is refused if it is read
        self._options[key] = option
        return key

    def _key_of_view(self, name: str, view: View, is_stable: bool) -> Hashable:
        steps = tuple(axis.step if isinstance(axis, Stretch) else None for axis in view.axes)
        key = name, view.buffer, steps, view.order, view.remap, view.is_complex
        is_new, known = key not in self._options, self._options.setdefault(key, view)
        assert isinstance(known, View)
        slots, numbers = self._slots.setdefault(key, {}), _numbers(known)
        for at, number in enumerate(_numbers(view)):
            varies = number != numbers[at] or (is_new and not (is_stable or self._context.is_size(number)))
            if varies and at not in slots:
                slots[at], self.changes = self._slot(name), self.changes + 1
                numbers[at] = ir.Load(slots[at])
        self._options[key] = widened = _with_numbers(known, numbers)
        for extent in widened.shape:
            if isinstance(extent, ir.Load) and extent.buffer in slots.values():
                self._context.integers.note(extent.buffer, (0, LARGEST_SIZE), 0)
        self._context.writer.note_room(widened.shape, tensors.room_of(self._context, widened))
        return key

    def _slot(self, name: str) -> ir.Buffer:
        slot = self._context.writer.scalar(f"{name}_at", INT64)
        self._context.writer.note_data(slot)
        self.preamble.append(ir.Store(slot, (), build.ZERO))
        return slot

    def _copied_home(self, configuration: Configuration, is_entry: bool) -> Configuration:
        """A tensor that the body makes ends with the iteration, so the variable gets one that outlives it.

        What it comes in with is copied there too, which saves a configuration, unless a write could tell.
        """
        context = self._context
        arrays = {
            name: tensors.as_view(context, v) for name, v in configuration.items() if isinstance(v, View | Elementwise)
        }
        made = set(context.writer.tensors[self._known_tensors :]) - {home.buffer for home in self._homes.values()}
        homes: dict[str, View] = {}
        if is_entry:
            kept = (name for name, view in arrays.items() if (name, len(view.shape), view.dtype) in self._homes)
            homes = {name: self._home(name, arrays[name]) for name in kept if name not in self._peeled}
            made = {arrays[name].buffer for name in homes if name in self._sole_owners}
        while not is_entry:
            lost = made | {home.buffer for home in homes.values()}
            more = [
                name
                for name, view in arrays.items()
                if name not in homes and (view.buffer in lost or self._is_moving(view))
            ]
            if not more:
                break
            homes |= {name: self._home(name, arrays[name]) for name in more}
        made |= {home.buffer for home in homes.values()}
        return configuration | arrays | move_home(context, arrays, homes, made, self._first_write)

    def _lists_copied_home(self, configuration: Configuration) -> Configuration:
        """The same for a list, such as a search's next frontier. One that has two names is left, to be refused."""
        context, known = self._context, [*self._options.values()]
        for name, items in configuration.items():
            others = [each for other, each in configuration.items() if other != name]
            is_new = isinstance(items, tuple | Growing) and is_list(items) and items not in known
            if not is_new or items in others or self._lists.get(name, items) in others:
                continue
            if name not in self._lists:
                with context.writer.nested() as allocation:
                    home = lists.new_list(context, context.storage.number((self._loop, name)), (), None)
                    self._lists[name] = self._options[name, "list"] = replace(home, depth=self._depth)
                self.preamble += allocation
            lists.truncate(context, self._lists[name], Scalar.of(0))
            context.inline(LIST_METHODS["extend"], [self._lists[name], cast(Value, items)])
            configuration = configuration | {name: self._lists[name]}
        return configuration

    def _is_moving(self, view: View) -> bool:
        """The index map of a view that the body reshaped holds values which the next iteration changes."""
        return view.remap is not None and all(
            getattr(each, "remap", None) is not view.remap for each in self._options.values()
        )

    def _home(self, name: str, like: View) -> View:
        context, key = self._context, (name, len(like.shape), like.dtype)
        room, home = tensors.room_of(context, like), self._homes.get(key)
        if home:
            pairs = zip(home.shape, room, strict=True)
            room = tuple(
                old if old == new or context.is_capacity(old) else context.new_capacity() for old, new in pairs
            )
        if home is None or room != home.shape:
            self._configurations, self.changes = [], self.changes + 1  # they may come in or leave in other ways now
            with context.writer.nested() as allocation:
                context.tensor_name = name
                self._homes[key] = tensors.uninitialised(context, room, like.dtype)
            self.preamble += allocation
        return self._homes[key]


def _is_constant(value: Value) -> bool:
    leaves = (each for each in nested([value]) if not isinstance(each, tuple))
    return all(
        not isinstance(each.value, Closure | slice)
        if isinstance(each, Static)
        else getattr(each, "constant", None) is not None
        for each in leaves
    )


def _numbers(view: View) -> list[ir.Expr]:
    return [
        each for axis in view.axes for each in ((axis.start, axis.extent) if isinstance(axis, Stretch) else (axis,))
    ]


def _with_numbers(view: View, numbers: Sequence[ir.Expr]) -> View:
    given = iter(numbers)
    axes = (Stretch(next(given), a.step, next(given)) if isinstance(a, Stretch) else next(given) for a in view.axes)
    return replace(view, axes=tuple(axes))
