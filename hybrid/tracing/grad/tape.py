"""Runs a function's kernel calls as they come, and notes those that a gradient must go back through."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from hybrid.array.tensor import Tensor
from hybrid.dispatch.derived import Derived
from hybrid.dispatch.kernel import RECORDER, Kernel, ResultType, is_traced, leaves_for, translation_for
from hybrid.dispatch.parts import detached, pass_on_writes, prepare_writes, sources_of
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.signature import Result
from hybrid.tracing.grad.arithmetic import assign, is_array, is_float, native
from hybrid.tracing.grad.kernels import pure_form
from hybrid.tracing.grad.numbers import is_taken_as_number, with_numbers_as_tensors
from hybrid.tracing.grad.steps import Call, KernelStep, Step, translation_of, values_in
from hybrid.tracing.grad.tracked import Level, Stored, Tracked, Version, read_only, refuse_escape
from hybrid.tracing.jit.trace import call_python, handlers
from hybrid.tracing.jit.traced import Traced
from hybrid.tracing.jit.trees import leaves_of, map_leaves


class Tape(Level):
    """It is the RECORDER while the function runs. Tapes nest, and the outermost may be inside a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        # Tensors that the function reaches by itself, such as Parameters, are known by their identity.
        self._watched: dict[int, tuple[Tensor, Version]] = {}
        self._views: dict[int, list[Stored]] = defaultdict(list)  # those that are exposed, by their array's identity

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with handlers(self, self._note_reading):
                return function(*args, **kwargs)
        except ValueError as error:
            if type(error) is ValueError and isinstance(error.__cause__, CompileError):
                raise error.__cause__ from None  # NumPy hides a refusal when it assigns a cell
            raise

    def track(self, array: Any, is_active: bool, kind: type[Tracked] = Tracked) -> Tracked:
        """What stands for an argument. Its memory is neither copied nor written."""
        self._refuse_renamed_weights([array])
        return kind(self, Version(self._exposed(array), is_active))

    def watch(self, tensor: Tensor, is_active: bool) -> Version:
        if id(tensor) not in self._watched:
            self._watched[id(tensor)] = tensor, Version(self._exposed(tensor), is_active)
        return self._watched[id(tensor)][1]

    def owns(self, leaf: Any) -> bool:
        return isinstance(leaf, Tracked) and leaf.level is self

    def is_active(self, leaf: Any) -> bool:
        return (self.owns(leaf) or id(leaf) in self._watched) and self.version(leaf).is_active

    def version(self, array: Any) -> Version:
        if self.owns(array):
            return array.version  # type: ignore[no-any-return]
        if id(array) in self._watched or (isinstance(array, Tensor) and array.owns_memory):
            return self.watch(array, is_active=False)
        return Version(Stored(native(array), is_exposed=True))

    def save(self, array: Any, version: Version) -> None:
        """Nothing would show if NumPy changed an array that the function reaches by itself, so that is copied."""
        if not self.owns(array) and id(array) not in self._watched:
            version.stored.protect()

    def write(self, target: Any, version: Version) -> None:
        if self.owns(target):
            target.version = version
        else:
            self._write_memory(target, version)
        with handlers(self, self._note_reading):
            pass_on_writes([target])

    def _write_memory(self, target: Any, version: Version) -> None:
        if version.is_active and not isinstance(target, Tensor):
            refuse_escape("a value that is being differentiated is written to an array that is no Tensor or argument")
        self._release(target)
        with detached(target):  # the tape has to see its sources change
            assign(target, version.stored.value)
        if version.is_active:
            self._watched[id(target)] = target, version

    def __call__(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        given = leaves_of((args, kwargs, out))
        self._refuse_renamed_weights(given)
        if is_traced(kernel):
            args, kwargs = with_numbers_as_tensors(kernel, (args, kwargs))
            self._refuse_captured_weights(kernel, (args, kwargs))
        given += [source for leaf in given for source in sources_of(leaf)]
        with self.outside():
            if any(self.owns(leaf) or id(leaf) in self._views or id(leaf) in self._watched for leaf in given):
                return self._call(kernel, (args, kwargs), out)
            return kernel(*args, **kwargs, **({} if out is None else {"out": out}))

    def python(
        self, function: Callable[..., Any], inputs: Sequence[Any], types: Sequence[ResultType], name: str
    ) -> list[Tracked]:
        leaves = leaves_of(tuple(inputs))
        if any(map(self.is_active, leaves)):
            remedy = "Give it a `bprop`, write it as a kernel, or apply `ops.stop_gradient` to its inputs."
            raise CompileError(f"{name} is plain Python, which cannot be differentiated", user_span(), remedy)
        is_ours = list(map(self.owns, leaves))

        def guarded(*arrays: Any) -> list[Any]:
            ours = iter(is_ours)
            with handlers(None, self._refuse_if_active):
                results = function(*map_leaves(lambda leaf: read_only(leaf) if next(ours) else leaf, arrays))
            return [result.copy() for result in results]  # the function may keep them

        with self.outside():
            for leaf in leaves:
                self._release(leaf)
            values = map_leaves(lambda leaf: leaf.version.stored.value if self.owns(leaf) else leaf, tuple(inputs))
            return [Tracked(self, Version(Stored(result))) for result in call_python(guarded, values, types, name)]

    def _call(self, kernel: Kernel, call: Call, out: Any) -> Any:
        leaves = leaves_for(kernel, *call)
        positions = [position for position, leaf in enumerate(leaves) if is_array(leaf)]
        arrays = [leaves[position] for position in positions]
        versions, stored = self._as_stored(call, arrays)
        numbers = [number for number, array in enumerate(arrays) if is_taken_as_number(array, kernel)]
        translation = translation_of(form := pure_form(kernel, numbers), values_in(stored))
        assert isinstance(translation, Derived)
        returns, written = translation.function_returns, translation.written_positions
        if form is kernel:  # an inner tape has made it pure
            returns, written = translation.returns, ()
        name, targets = translation.program.name, [leaves[position] for position in written]
        _require_one_name(name, targets, arrays)
        if any(map(sources_of, targets + leaves_of(out))):
            with handlers(self, self._note_reading):
                prepare_writes(name, arrays, targets, leaves_of(out))
            versions, stored = self._as_stored(call, arrays)
        args, kwargs = values_in(stored)
        pinned = pure_form(kernel, numbers, map(positions.index, written))
        values = (form if RECORDER.get() is None else pinned)(*args, **kwargs)

        read = [positions.index(position) for position in translation.input_positions]
        inputs = {number: version for number in read if (version := versions[id(arrays[number])]).is_active}
        results = [Version(Stored(value), bool(inputs) and is_float(value)) for value in values]
        if any(result.is_active for result in results):
            for array in arrays:
                self.save(array, versions[id(array)])
            self.steps.append(KernelStep(pinned, translation, stored, [*inputs], [*inputs.values()], results))

        count = len(results) - len(targets)
        each_return = returns if isinstance(returns, tuple) else () if returns is None else (returns,)
        made = [Tracked(self, results[number], Result("scalar", number) in each_return) for number in range(count)]
        if out is not None:
            made = _fitting(name, leaves_of(out), made)
            targets = made + targets
        for target, result in zip(targets, results[len(results) - len(targets) :], strict=True):
            self.write(target, result)
        returned = tuple((leaves if each.kind == "argument" else made)[each.index] for each in each_return)
        return returned if isinstance(returns, tuple) else returned[0] if returned else None

    def _as_stored(self, call: Call, arrays: Sequence[Any]) -> tuple[dict[int, Version], Call]:
        """The version of each array, by its identity, and the call on what those store."""
        versions = {id(array): self.version(array) for array in arrays}
        return versions, map_leaves(lambda leaf: versions[id(leaf)].stored if id(leaf) in versions else leaf, call)

    def _exposed(self, array: Any) -> Stored:
        stored = Stored(native(array), is_exposed=True)
        if isinstance(array, Tracked) and array.level.is_open:
            stored.protect()  # which copies nothing
        elif stored.value is array:
            self._views[id(array)].append(stored)
        return stored

    def _release(self, array: Any) -> None:
        """Before an array can change under us."""
        for stored in self._views.pop(id(array), ()):
            stored.protect()
        self._watched.pop(id(array), None)

    def _refuse_captured_weights(self, kernel: Kernel, call: Call) -> None:
        """A traced function compiles in what it captures, and reads all of that to know that it is still current."""
        if not any(version.is_active for _, version in self._watched.values()):
            return
        read: list[Tensor] = []
        with handlers(None, read.append):
            translation_for(kernel, *call)[0].is_current()
        if any(map(self.is_active, read)):
            problem = f"{kernel.hybrid_source.tree.name} captures a tensor that is being differentiated"
            raise CompileError(problem, user_span(), "Pass it as an argument.")

    def _refuse_renamed_weights(self, leaves: Sequence[Any]) -> None:
        """A graph will be run on other arguments too, so a use of one cannot count as a use of a weight."""
        for leaf in leaves:
            watched = self._watched.get(leaf.argument_id) if isinstance(leaf, Traced) and leaf.argument_id else None
            if watched and watched[1].is_active:
                problem = "a weight whose gradient is wanted is used as an argument of a graph"
                raise CompileError(
                    problem, user_span(), "Use the Parameter itself, or ask for the argument's gradient."
                )

    def _refuse_if_active(self, tensor: Tensor) -> None:
        if self.is_active(tensor):
            refuse_escape()

    def _note_reading(self, tensor: Tensor) -> None:
        self._refuse_if_active(tensor)
        with self.outside():
            self._release(tensor)
            tensor.storage()  # tells whatever is recording outside


def _require_one_name(name: str, targets: Sequence[Any], arrays: Sequence[Any]) -> None:
    if any(sum(array is target for array in arrays) > 1 for target in targets):
        raise CompileError(f"{name} writes a tensor that it is given twice", user_span(), "Pass a copy as one of them.")


def _fitting(name: str, targets: list[Any], made: Sequence[Tracked]) -> list[Any]:
    found = [f"{native(each).dtype.name} {tuple(each.shape)}" if is_array(each) else repr(each) for each in targets]
    wanted = [f"{each.dtype.name} {each.shape}" for each in made]
    if found != wanted:
        problem = f"`out` is {' and '.join(found)}, but {name} makes {' and '.join(wanted) or 'nothing'}"
        raise ShapeError(problem, user_span(), "Pass one array of that shape and dtype for each new tensor.")
    return targets
