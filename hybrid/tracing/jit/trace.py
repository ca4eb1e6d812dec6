"""Records the calls that a function makes, as the nodes of a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import Any, NoReturn

import numpy as np

from hybrid.array import views
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Trace, Tracer
from hybrid.dispatch import keys, placement, trees
from hybrid.dispatch.arguments import ArrayType, as_number, element_strides
from hybrid.dispatch.call import Call, PythonCall, eagerly
from hybrid.dispatch.launcher import require_fit, require_out
from hybrid.dispatch.operation import Derived, Operation, output_types, require_known_shapes
from hybrid.errors import CompileError, user_span
from hybrid.frontends.guards.guard_set import Contents
from hybrid.frontends.signature import Translation
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType, is_supported
from hybrid.ir.rebuilding import redirect
from hybrid.ir.traversal import calls_out, loops_in, statements
from hybrid.runtime.arrays import needs_copy, plain_copy
from hybrid.runtime.cuda.array import Storage, device_of
from hybrid.runtime.cuda.device import Device
from hybrid.tracing.derivations import pure_form
from hybrid.tracing.jit.draws import Draws
from hybrid.tracing.jit.graph import Callee, KernelNode, Node, OpaqueNode, Value

ARRAYS = (np.ndarray, Tensor)


@dataclass
class Captured:
    """An array or Tensor that a node uses, and that did not come from the arguments."""

    source: Storage | Tensor
    array: Storage
    value: Value
    contents: Contents | None  # kept once Python can change them


@dataclass(frozen=True)
class Reference:
    """A value, or a view of one that a run takes of its real memory."""

    values: tuple[Value, ...]  # it, and then each integer in the steps that is traced
    steps: Sequence[views.Step] = ()

    def resolved(self, arrays: Iterator[Any]) -> tuple[Any, list[views.Step]]:
        """The base and the steps, given the arrays of its values."""

        def known(item: Any) -> Any:
            return int(Tensor.wrap(next(arrays))) if isinstance(item, Tensor) else item

        base = next(arrays)
        return base, [views.Index((*map(known, step[0]),)) if step.is_dynamic else step for step in self.steps]


class Untraceable(BaseException):
    """The function has to run eagerly. It is no Exception, so that the function's own handlers let it pass."""


class Recorder(Trace):
    """A tracer's value is a Value.

    An element-wise update of the graph's own tensor becomes a pure call, which can fuse. Any other write is a node of
    its own, on real views: so it costs no copy, and every other name for that memory sees it.
    """

    hides_values = True

    def __init__(self, changing: Sequence[object]) -> None:
        """Integers that are among `changing` stay run-time values, as all floats do. Others are compiled in."""
        super().__init__()
        self.nodes: list[Node] = []
        self.captured: dict[int, Captured] = {}
        self.seen: dict[int, Tensor] = {}  # the Tensors whose contents Python has read
        self.written: set[Value] = set()  # what a kernel or Python may change
        self.assigned: set[int] = set()  # the slots of those that a kernel writes
        self.private: set[Value] = set()  # what a kernel has made, and Python has not been given
        self.roaming: set[int] = set()  # the identities of the captured arrays that go to the graph's device
        self.still_current: dict[Callable[[], bool], None] = {}
        self.draws = Draws()
        self.slots = 0
        self.device: Device | None = None  # the first that holds an argument or a captured array
        self._changing = changing

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given, treedef = trees.flatten((args, kwargs))
        with self:
            results, nesting = trees.flatten(function(*args, **kwargs))
            roots = [leaf.root for leaf in results if self.owns(leaf)]
            for at, leaf in enumerate(results):
                # What nothing else can see is read, so that the rest of its base need never be computed.
                is_alone = self.follows(leaf) and sum(root is leaf.base for root in roots) == 1
                if is_alone and self._is_private(leaf.base) and leaf.size < leaf.base.size:
                    results[at] = self.read(leaf)
        left, now = trees.flatten((args, kwargs))
        if now != treedef or not all(map(is_, left, given)):
            remedy = "A graph works on a copy of it. Return the new items instead, or change a copy of your own."
            raise CompileError("the function changes a list or dict that it is given", user_span(), remedy)
        for leaf in results:
            if not isinstance(leaf, Tensor) and _holds_tracer(leaf):
                remedy = "Return tensors in tuples, named tuples, lists and dicts."
                raise CompileError(f"a graph cannot return tensors inside a {type(leaf).__name__}", user_span(), remedy)
        for each in self.captured.values():
            if placement.storage_of(each.source) is not each.array or (each.contents and not each.contents.unchanged()):
                use = next((node for node in self.nodes if each.value in node.inputs), None)
                problem = f"Python changes an array after giving it to {use.name if use else 'a kernel'}"
                remedy = "The graph runs after the function has returned. Use a new array, or change it with a kernel."
                raise CompileError(problem, use.span if use else user_span(), remedy)
        return results, nesting

    def given(self, array: Storage, roams: bool = False) -> Value:
        if isinstance(array, np.ma.MaskedArray) or not is_supported(array.dtype.newbyteorder("=")):
            problem = f"a graph cannot take a {type(array).__name__} of dtype {array.dtype}"
            raise CompileError(problem, user_span(), f"Give a plain array of one of {', '.join(map(str, DType))}.")
        self.device = self.device or device_of(array)
        may_move = (roams or placement.TARGET is not None) and isinstance(array, np.ndarray)  # and so become dense
        is_copied = needs_copy(array) or (may_move and not array.flags.c_contiguous)
        strides = None if is_copied else element_strides(array)
        return replace(self._new(ArrayType.of(array)), strides=strides, needs_copy=is_copied)

    def reference(self, leaf: Any) -> Any:
        """Anything but an array stands for itself."""
        if not isinstance(leaf, ARRAYS):
            return leaf
        if not self.follows(leaf):
            return Reference((self._value(leaf),))
        steps = leaf.steps()  # type: ignore[union-attr]
        integers = (item for step in steps if step.is_dynamic for item in step[0] if isinstance(item, Tensor))
        return Reference((*map(self._value, (leaf.base, *integers)),), steps)

    def contents(self, tracer: Tensor) -> NoReturn:
        remedy = (
            "A graph is traced once and run on many values, so Python cannot look at them. Choose with `ops.Select`, "
            "move this into a kernel or a pyfunc, or do it outside the traced function."
        )
        raise CompileError("Python asks for the contents of a traced tensor", user_span(), remedy)

    def device_of(self, tracer: Tracer) -> str:
        return str(self.device or "cpu")

    def call(self, call: Call) -> Any:
        translation = self._translate(call.operation, call.leaves)
        program, types = translation.program, output_types(translation)
        require_known_shapes(translation, "`jit`")
        self.roaming.update(id(call.leaves[at]) for at in call.operation.roaming)
        if call.out is not None:
            require_fit(program, translation.returns, call.complex_out)
            require_out(program, [ArrayType.of(x) if isinstance(x, ARRAYS) else x for x in call.out], types)
        targets = [*(call.leaves[at] for at in translation.written), *(call.out or ())]
        reason = "has lengths that depend on data" if translation.capacities else _why_opaque(program)
        if targets and not reason and all(map(self._is_private, targets)) and _updates_all(call, translation):
            return super().call(call)
        if targets or reason:
            self.assigned.update(self.reference(leaf).values[0].slot for leaf in targets)
            reason = "writes in place" if targets else reason
            made = self._opaque(
                program.name, reason, _launching(call, translation), call.given, targets, () if call.out else types
            )
        else:
            made = self._node(translation, [*map(self.read, call.leaves)])
        return self.result(call, translation.returns, made)

    def pure(self, call: Call, leaves: list[Any]) -> tuple[Derived, Callable[[], list[Tracer]]]:
        *_, translation = pure_form(call.operation, (), lambda form: self._translate(form, leaves))
        return translation, lambda: self._node(translation, leaves)

    def rebind(self, target: Any, new: Tracer) -> None:
        target.value = new.value

    def call_python(self, call: PythonCall) -> list[Any]:
        def run(leaves: Sequence[Any]) -> list[Storage]:
            return [plain_copy(a) if needs_copy(a) or not a.flags.c_contiguous else a for a in call.run(leaves)]

        arrays = [leaf for leaf in call.leaves if isinstance(leaf, ARRAYS)]
        self.private.difference_update(self.reference(leaf).values[0] for leaf in arrays)
        return self._opaque(call.name, "calls Python", run, call.leaves, arrays, call.types)

    def draw_key(self, generator: Any) -> Tracer:
        """Each run draws its own. That is done as early as Python's other calls allow, so that it parts no group."""
        value = self._new(kind := ArrayType(keys.KEY_SHAPE, keys.KEY_DTYPE))
        draw = self.draws.next_from(keys.meant(generator, self.library))
        after = max((at + 1 for at, node in enumerate(self.nodes) if isinstance(node, OpaqueNode)), default=0)
        node = OpaqueNode("random key", "is drawn", lambda _: [draw()], (), (), (value,), user_span())
        self.nodes.insert(after, node)
        return Tracer(self, value, kind)

    def depend_on(self, is_current: Callable[[], bool]) -> None:
        self.still_current[is_current] = None

    def note_read(self, tensor: Tensor) -> None:
        self.seen[id(tensor)] = tensor
        for each in self.captured.values():
            if isinstance(each.source, Tensor) and each.source.root is tensor:
                if each.value in self.written:
                    self.contents(tensor)  # refuses: the graph has yet to write it
                each.contents = each.contents or Contents(each.array)

    def _translate(self, operation: Operation, leaves: Sequence[Any]) -> Translation:
        constants = [at for at, leaf in enumerate(leaves) if isinstance(leaf, int) and leaf not in self._changing]
        with eagerly():
            translation = operation.translate(leaves, constants)
        self.still_current[translation.is_current] = None
        return translation

    def _node(self, translation: Translation, leaves: Sequence[Any]) -> list[Tracer]:
        inputs = tuple(self._value(leaves[position]) for position in translation.input_positions)
        outputs = tuple(map(self._new, output_types(translation)))
        numbers = (*(as_number(leaves[at]) for at in translation.scalar_positions), *translation.constants)
        callee = Callee.of(_with_strides(translation.program, inputs))
        self.nodes.append(KernelNode(callee, inputs, numbers, outputs, user_span()))
        self.private.update(outputs)
        return [Tracer(self, value, ArrayType.of(value)) for value in outputs]

    def _opaque(
        self,
        name: str,
        reason: str,
        launch: Callable[[Sequence[Any]], Sequence[Storage]],
        leaves: Sequence[Any],
        targets: Sequence[Any],
        types: Sequence[ArrayType],
    ) -> list[Tracer]:
        references = list(map(self.reference, leaves))
        inputs = tuple(value for each in references if isinstance(each, Reference) for value in each.values)
        written, outputs = tuple(self.reference(leaf).values[0] for leaf in targets), tuple(map(self._new, types))
        # Nothing would show if NumPy went on to read it, before the graph has run.
        if any(each.source is each.array and each.value in written for each in self.captured.values()):
            raise Untraceable(f"{name} writes a NumPy array that is not an argument")

        def run(arrays: tuple[Storage, ...]) -> Sequence[Storage]:
            given = iter(arrays)
            return launch([views.followed(*x.resolved(given)) if isinstance(x, Reference) else x for x in references])

        self.written.update(written)
        self.writes += 1
        self.nodes.append(OpaqueNode(name, reason, run, inputs, written, outputs, user_span()))
        return [Tracer(self, value, ArrayType.of(value)) for value in outputs]

    def _new(self, kind: ArrayType) -> Value:
        self.slots += 1
        return Value(self.slots - 1, kind.shape, kind.dtype)

    def _is_private(self, leaf: Any) -> bool:
        return self.owns(leaf) and leaf.value in self.private

    def _value(self, leaf: Any) -> Value:
        """Of an array that is not followed as a view."""
        if self.owns(leaf):
            return leaf.value  # type: ignore[no-any-return]
        if isinstance(leaf, Tracer) and leaf.traced_by.hides_values:
            remedy = "Return it from the function that made it, and pass it in as an argument."
            raise CompileError("this tensor was left over from tracing another call", user_span(), remedy)
        if id(leaf) not in self.captured:
            placement.follow_target(leaf)
            root = leaf.root if isinstance(leaf, Tensor) else None
            if isinstance(leaf, Tracer):  # of a differentiation that has ended
                leaf = Tensor.wrap(leaf.storage())
            with eagerly():
                array = placement.storage_of(leaf)
            is_shared = isinstance(array, np.ndarray) and not getattr(root, "owns_memory", False)
            contents = Contents(array) if is_shared or id(root) in self.seen else None
            self.captured[id(leaf)] = Captured(leaf, array, self.given(array, id(leaf) in self.roaming), contents)
        return self.captured[id(leaf)].value


def _launching(call: Call, translation: Translation) -> Callable[[Sequence[Any]], Sequence[Storage]]:
    """What makes the call on other leaves, and gives the new arrays in the order of the program's outputs."""
    call, numbers = call.on([None] * len(call.given)), range(0 if call.out else len(translation.program.outputs))
    is_plain = not any(result.is_complex or result.kind == "list" for result in translation.results)

    def launch(given: Sequence[Any]) -> Sequence[Storage]:
        if not is_plain:
            return call.on(given).outputs()[1][: len(numbers)]
        results = [leaf for leaf in trees.leaves_of(call.on(given).run()) if leaf is not None]  # it may take a shortcut
        made = {each.index: x for each, x in zip(translation.results, results, strict=True) if each.kind != "argument"}
        return [np.asarray(made[n]) if isinstance(made[n], np.generic) else made[n] for n in numbers]

    return launch


def _updates_all(call: Call, translation: Translation) -> bool:
    """Whether its pure form would cost no more: it has `out`, or is one of our own element-wise updates."""
    buffers = dict(zip(translation.input_positions, translation.program.inputs, strict=True))
    written, body = {buffers[at] for at in translation.written}, translation.program.body
    stores = [each for each in statements(body) if isinstance(each, ir.Store | ir.Update) and each.buffer in written]
    pairs = (pair for store in stores for pair in zip(store.indices, store.buffer.shape, strict=True))
    is_whole = all(isinstance(index, ir.Var) or extent == ir.Const(1) for index, extent in pairs)
    return not written or (call.operation.settings.copies_overlaps and is_whole)


def _holds_tracer(item: object) -> bool:
    slots = [getattr(item, name, None) for name in getattr(type(item), "__slots__", ())]
    return any(isinstance(leaf, Tracer) for leaf in trees.leaves_of((getattr(item, "__dict__", None), slots)))


def _with_strides(program: ir.Program, inputs: Sequence[Value]) -> ir.Program:
    for old, value in zip(program.inputs, inputs, strict=True):
        if value.strides:
            new = replace(old, strides=tuple(map(ir.Const, value.strides)))
            buffers = tuple(new if buffer is old else buffer for buffer in program.inputs)
            program = replace(program, inputs=buffers, body=redirect(program.body, old, new, tuple))
    return program


def _why_opaque(program: ir.Program) -> str:
    if calls_out(program.body):
        return "calls Python"
    return "has a schedule of its own" if any(loop.fixed or loop.thread for loop in loops_in(program.body)) else ""
