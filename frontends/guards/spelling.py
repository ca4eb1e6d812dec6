"""What bytecode tells: the names by which a function gets at objects, and which of its lines a trace really ran."""

import dis
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

# "update" is `calls += 1` or `table[key] = x`, and "append" is `log.append(x)`. Neither need depend on the old value.
How = Literal["read", "update", "append", "store"]

_KINDS = {
    opname: kind
    for kind, opnames in {
        "global": "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS STORE_GLOBAL",
        "cell": "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF STORE_DEREF",
        "attribute": "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR IMPORT_FROM STORE_ATTR",
    }.items()
    for opname in opnames.split()
}
_DOTS = ("LOAD_ATTR", "LOAD_METHOD")
_IGNORED = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "COPY")
_ADDERS = ("append", "extend", "add", "write")
_FORMATTERS = ("format", "format_map")
_FORMAT_FIELDS = re.compile(r"\{\w*\.([\w.]+)")  # as in "{0.scale}".format(settings)
_HOOKS: Any = ((sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile))


class Use(NamedTuple):
    kind: str  # "global", "cell", "attribute" or "import"
    name: str
    how: How
    line: int | None
    then: str = ""  # the attribute that the next use takes straight from this one's value
    keys: tuple[object, ...] = ()  # or the constant keys that it is indexed with, as in `config["model"]["depth"]`


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def global_names(code: CodeType) -> set[str]:
    return {use.name for each in with_inner(code) for use in uses(each) if use.kind == "global"}


def uses(code: CodeType) -> list[Use]:
    return _uses(code, code.co_linetable)  # equal code objects may lie on different lines


@lru_cache(maxsize=4096)
def _uses(code: CodeType, _: bytes) -> list[Use]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED or step.is_jump_target]
    found: list[Use] = []
    hows = _hows(steps)
    for at, step in enumerate(steps):
        kind, name, line = _KINDS.get(step.opname), step.argval, step.positions and step.positions.lineno
        if step.opname == "IMPORT_NAME":
            level = next(each.argval for each in reversed(steps[:at]) if type(each.argval) is int)
            found.append(Use("import", "." * level + name, "read", line))
        elif step.opname == "LOAD_CONST" and isinstance(name, str):
            words = [word for field in _FORMAT_FIELDS.findall(name) for word in field.split(".")]
            found += (Use("attribute", word, "read", line) for word in words)
        elif step.opname == "MATCH_CLASS" or (
            step.opname in _DOTS and name in _FORMATTERS and not _is_constant(steps[at - 1])
        ):
            found.append(Use("attribute", "__dict__", "read", line))
        elif step.opname == "COMPARE_OP" and name in ("==", "!=") and not _is_constant(steps[at - 1]):
            found.append(Use("attribute", "==", "read", line))
        elif kind == "global" and name in ("getattr", "hasattr") and (literal := _literal_name(steps[at + 1 :])):
            found.append(Use("attribute", literal, "read", line))
        elif kind and name.isidentifier():  # pytest adds helpers with other names to an `assert`
            after = steps[at + 1]
            is_chained = after.opname in _DOTS and not after.is_jump_target
            is_shown = after.opname.startswith(("FORMAT_", "CONVERT_")) or steps[at - 1].argval in ("str", "repr")
            then = after.argval if is_chained else "__repr__" if is_shown else ""
            line = found[-1].line if found and found[-1].then == name else line
            found.append(Use(kind, name, hows.get(at, "read"), line, then, _keys(steps, at + 1)))
    return found


def _is_constant(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _ends_call(steps: Sequence[dis.Instruction], arguments: int) -> bool:
    """Whether the steps are a constant, which is a call's argument with that number, and at most one plain other."""
    rest = [(step.opname, step.arg) for step in steps[1:3]]
    has_default = rest[1:] == [("CALL", arguments + 1)] and rest[0][0].startswith("LOAD_") and rest[0][0] not in _DOTS
    return _is_constant(steps[0]) and (has_default or rest[:1] == [("CALL", arguments)])


def _literal_name(steps: Sequence[dis.Instruction]) -> str:
    """The second argument, if these are the rest of a plain call such as `getattr(self.settings, "scale", None)`."""
    at = next(at for at, step in enumerate(steps) if at and step.opname != "LOAD_ATTR")
    is_plain = isinstance(steps[0].argval, str) and isinstance(steps[at].argval, str)
    return steps[at].argval if is_plain and _ends_call(steps[at:], 2) else ""


def _keys(steps: Sequence[dis.Instruction], at: int) -> tuple[object, ...]:
    if _is_constant(steps[at]) and steps[at + 1].opname == "BINARY_SUBSCR":
        return steps[at].argval, *_keys(steps, at + 2)
    is_get = steps[at].opname in _DOTS and steps[at].argval == "get" and _ends_call(steps[at + 1 : at + 4], 1)
    return (steps[at + 1].argval,) if is_get else ()


def _hows(steps: Sequence[dis.Instruction]) -> dict[int, How]:
    """For the steps that are not plain reads. Positions in the source show which load a store belongs to."""
    hows: dict[int, How] = {}
    loads: dict[object, int] = {}  # the last to start at each line and column
    for at, step in enumerate(steps):
        where = step.positions
        start = (where.lineno, where.col_offset) if where and where.col_offset is not None else at
        load = loads.get(start)
        if _KINDS.get(step.opname) == "attribute" and step.argval in _ADDERS and step.opname.startswith("LOAD_"):
            is_direct = steps[at - 1].opname in _KINDS
            hows[at - 1 if is_direct or load is None else load] = "append" if is_direct else "update"
        elif step.opname.startswith("STORE_"):
            hows[at] = "store"
            is_augmented = load is not None and (steps[load].positions, steps[load].argval) == (where, step.argval)
            if load is not None and (is_augmented or step.opname in ("STORE_SUBSCR", "STORE_SLICE")):
                hows[load] = "update"
        elif step.opname in _KINDS:
            loads[start] = at
    return hows


class Execution:
    """Until it has watched a run, any code may have run."""

    def __init__(self) -> None:
        self.is_known = False
        self._called: set[int] = set()  # code goes by its identity, which is much quicker than its hash
        self._lines: dict[int, set[int | None]] = {}

    def ran(self, code: CodeType, line: int | None = None) -> bool:
        lines = self._lines.get(id(code))
        return not self.is_known or (id(code) in self._called and (not lines or line is None or line in lines))

    @contextmanager
    def watch(self, by_line: Iterable[int]) -> Iterator[None]:
        """A debugger, a profiler or coverage keeps its hook. The second hook sees calls, but not lines."""
        free = [(get, install) for get, install in _HOOKS if get() is None or _watcher(get())]
        if not free:
            yield
            return
        get, install = free[0]
        outer = _watcher(previous := get())
        self._lines = {code: set() for code in by_line} | (outer._lines if outer else {})
        install(hook := self._on_call)
        try:
            yield
        finally:
            if get() is hook:  # or else a debugger has taken over
                install(previous)
                self.is_known = True
            if outer:
                outer._called |= self._called

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._called.add(code := id(frame.f_code))
        return self._on_line if code in self._lines else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self._lines[id(frame.f_code)].add(frame.f_lineno)
        return self._on_line


def _watcher(hook: object) -> Execution | None:
    """Traces nest."""
    owner = getattr(hook, "__self__", None)
    return owner if isinstance(owner, Execution) else None
