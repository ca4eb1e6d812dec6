"""Tensor variables that a run-time loop or branch assigns, as in `state = a * state + b`.

Such a variable gets a tensor of its own, its home, and its value is copied there at each way out of the block. Python
would share the memory instead. That shows only if one of the two is written while the other lives.
Then, or if its shape changes, the variable is kept by reference.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from hybrid.frontends.element_types import ElementType
from hybrid.frontends.script import empty_lists, tensors
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.frame import UNSET, Bindings
from hybrid.frontends.script.storage import Way
from hybrid.frontends.script.values import View, buffers_read
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32


class Homes:
    """Those of one loop or branch. It is made before the block is translated."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._first_tensor, self._first_write = len(context.writer.tensors), len(context.sharing.writes)
        self.views: dict[str, View] = {}

    def enter_loop(self, assigned: Collection[str], in_header: Collection[str]) -> None:
        frame = self._context.frame
        for name in sorted(frame.kept_by(Way.COPIED, assigned)):
            if (view := _tensor(frame.bindings, name)) is None:
                continue
            is_fit = name not in in_header and not view.remap and view.dtype is self._working_dtype(view)
            if is_fit and is_sole_owner(self._context, name):
                self.views[name] = view
            else:
                self._add(name, view)
                frame.bindings = self._moved(frame.bindings, [name], made=())
        self._first_tensor = len(self._context.writer.tensors)

    def join_arms(self, ends: list[Bindings], before: Bindings) -> None:
        """Makes a home for each variable that is a tensor at the end of every arm, and needs one."""
        for name in sorted(self._context.frame.kept_by(Way.COPIED, ends[0] if ends else ())):
            views = [view for end in ends if (view := _tensor(end, name))]
            if len(views) == len(ends) and any(view != _tensor(before, name) for view in views):
                self._add(name, views[0])

    def leave(self, bindings: Bindings) -> Bindings:
        """Copies each variable home, and gives the bindings after that."""
        names = [name for name, home in self.views.items() if bindings[name].value != home]
        return self._moved(bindings, names, made=self._context.writer.tensors[self._first_tensor :])

    def _add(self, name: str, like: View) -> None:
        if not all(map(self._context.is_size, like.shape)):
            self._context.storage.require(self._context.frame.variable(name), Way.BY_REFERENCE)
        self._context.tensor_name = name
        self.views[name] = tensors.new_tensor(self._context, like.shape, self._working_dtype(like))

    def _moved(self, bindings: Bindings, names: list[str], made: Collection[ir.Buffer]) -> Bindings:
        sources = {name: self._fitting(name, bindings[name].value) for name in names}
        move_home(self._context, sources, {name: self.views[name] for name in names}, made, self._first_write)
        return bindings | {name: replace(bindings[name], value=self.views[name]) for name in names}

    def _fitting(self, name: str, value: object) -> View:
        home = self.views[name]
        if isinstance(value, View) and value.shape == home.shape and self._working_dtype(value) is home.dtype:
            return value
        self._context.storage.require(self._context.frame.variable(name), Way.BY_REFERENCE)
        raise AssertionError(name)  # it was COPIED, so that has started again

    def _working_dtype(self, view: View) -> ElementType:
        return FLOAT32 if view.dtype.is_half and not self._context.arithmetic.strict else view.dtype


def move_home(
    context: Context,
    arrays: Mapping[str, View],
    homes: Mapping[str, View],
    made: Collection[ir.Buffer],
    first_write: int,
) -> dict[str, View]:
    """Copies each variable that has a home to a corner of it. Nothing older than the block names what it has `made`."""
    sharing, sources, moved = context.sharing, {name: arrays[name] for name in homes}, {}
    empty_lists.require_items(context, *sources.values())
    for name, source in sources.items():
        twins = [homes[other].buffer for other in homes if sources[other].buffer is source.buffer]
        older = [buffer for buffer in sharing.partners(source.buffer) if buffer not in made]
        sharing.moved(source.buffer, homes[name].buffer, first_write)
        if older or twins[1:]:
            sharing.link(context.frame.variable(name), [*twins, *older], first_write)
    with sharing.unseen():
        written = buffers_read(homes.values())  # these may be overwritten before they are read
        sources |= {name: tensors.copy(context, v, v.dtype) for name, v in sources.items() if v.buffer in written}
        for name, source in sources.items():
            shape = context.writer.freeze_view(source).shape
            for extent, room in zip(shape, homes[name].shape, strict=True):
                if context.is_capacity(room):
                    context.require_room(extent, room)
            moved[name] = View.corner(homes[name].buffer, shape, source.is_complex)
            tensors.store(context, moved[name], source)
    return moved


def is_sole_owner(context: Context, name: str) -> bool:
    """Whether it names a tensor that was made just now, and that nothing else can reach."""
    if not isinstance(view := context.frame.known(name), View):
        return False
    is_new = any(isinstance(stmt, ir.Allocate) and stmt.buffer is view.buffer for stmt in context.writer.block)
    is_new &= view.buffer not in context.of_lists  # what is noted of it would not hold for a later value
    return is_new and view.buffer not in buffers_read(context.other_values(name))


def _tensor(bindings: Bindings, name: str) -> View | None:
    value = bindings.get(name, UNSET).value
    return value if isinstance(value, View) and value.shape else None
