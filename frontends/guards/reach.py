"""Everything that a Python function can get at, found without running it, with a guard on each place on the way.

Code reaches an attribute by a name that it spells. So the search keeps the names in all of the user's code found so
far, and follows those in every object. It finds too much rather than too little, and what it does not know is
unguardable. A library's code is not read: `allowed` lists what is known of it.
"""

import builtins
import gc
import logging
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import resolve_name
from io import IOBase
from itertools import accumulate
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from hybrid.errors import HybridError
from hybrid.frontends.guards import allowed
from hybrid.frontends.guards.allowed import is_library, package
from hybrid.frontends.guards.guard_set import MISSING, GuardSet
from hybrid.frontends.guards.spelling import Execution, How, Use, uses, with_inner
from hybrid.runtime import generators
from hybrid.runtime.arrays import Operand
from hybrid.runtime.buffers import Array
from hybrid.runtime.cuda.array import Storage
from hybrid.runtime.foreign import Library, library_of

_Keys = tuple[object, ...]

_WRAPPED = frozenset({"__wrapped__", "registry"})
_NESTED = (list, tuple, set, deque, dict)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


@dataclass
class _Namespace:
    owner: Any
    table: dict[str, Any]
    is_library: bool
    stock: frozenset[str] = frozenset()  # the names that the code of its library classes reads
    is_reflected: bool = False  # that code went through all of its attributes
    is_sealed: bool = False  # a Tensor, a kernel or a jit function, which looks after its private attributes itself
    slots: dict[str, Any] = field(default_factory=dict)
    followed: set[tuple[str, _Keys]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.names = set(self.table)  # as they were when it was found


class Reach:
    def __init__(
        self,
        roots: Iterable[object],
        execution: Execution | None = None,
        *,
        only_executed: bool = False,
        into_kernels: bool = False,
        most_objects: float = float("inf"),
    ) -> None:
        """With an `execution`, a count or a log that is never looked at is out of reach, as is a special method that
        did not run, and with `only_executed` any line that did not. A kernel that is launched has its own guards.
        """
        self.guards = GuardSet()
        self.unguardable = ""  # the first reason why the guards are not enough
        self.arrays: list[Array] = []
        self.loans: list[partial[Storage]] = []  # each gives another library's array, wherever it now lies
        self.tensors: list[Any] = []
        self.generators: list[Any] = []  # of random numbers. Whoever runs the function sees that it draws none
        self.functions: list[FunctionType] = []  # the user's
        self.attributes: dict[str, set[tuple[How, _Keys]]] = defaultdict(set)  # what code does with each name
        self.has_kernels = False  # that are compiled in, so that their code counts although it never runs
        self._is_total, self._execution = execution is None, execution or Execution()
        self._only_executed, self._into_kernels = only_executed, into_kernels
        self._is_reflective = self._constructs = False
        self._stock: set[str] = set()
        self._seen: dict[int, object] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._pending = [(root, getattr(root, "__name__", "") if callable(root) else "") for root in roots]
        while self._pending:
            while self._pending:
                if len(self._seen) + len(self._pending) > most_objects:
                    self._refuse("so much")
                    return
                item, self._name = self._pending.pop()
                if type(item) not in allowed.NUMBERS_AND_TEXT and id(item) not in self._seen:
                    self._seen[id(item)] = item
                    self._visit(item)
            for space in self._namespaces.values():
                self._follow(space)
        if execution:
            self._finish()

    def differs_from(self, before: "Reach") -> bool:
        """Whether anything that is read has changed, or has come to exist, since an earlier search."""
        earlier = before._namespaces
        pairs = [(space, earlier[key]) for key, space in self._namespaces.items() if key in earlier]
        added = {name for space, old in pairs for name, _ in space.followed if name in space.names - old.names}
        return not added.isdisjoint(self.attributes) or not before.guards.hold_for(self.guards.guards)

    def _add(self, items: Iterable[object]) -> None:
        self._pending += [(item, self._name) for item in items if type(item) not in allowed.NUMBERS_AND_TEXT]

    def _refuse(self, what: str) -> None:
        named = f" (through `{self._name}`)" if self._name else ""
        self.unguardable = self.unguardable or f"it uses {what}{named}, which cannot be guarded"

    def _visit(self, item: Any) -> None:
        kind = type(item)
        if kind is FunctionType:
            self._function(item)
        elif issubclass(kind, ModuleType):
            is_theirs = is_library(vars(item).get("__name__")) or package(kind.__module__) == "hybrid"
            self._namespaces[id(item)] = _Namespace(item, vars(item), is_theirs)
            self._class(kind)
        elif issubclass(kind, type):
            self._constructs |= item is type or not is_library(item.__module__)
            self._class(item)
        elif issubclass(kind, np.ndarray):
            self.arrays.append(np.asarray(item))
            if item.dtype.hasobject or kind not in (np.ndarray, np.memmap):
                self._refuse(f"a {kind.__name__} of dtype {item.dtype}")
        elif kind in allowed.ROUTINES:
            self._routine(item)
        elif issubclass(kind, IOBase):
            if item is not sys.stdout and item is not sys.stderr and (item.closed or item.readable()):
                self._refuse("a file")
        elif issubclass(kind, logging.Logger | logging.LoggerAdapter):
            self.guards.watch("{0}.level, {0}.disabled", getattr(item, "logger", item))
        elif generators.is_plain(item):
            self.generators.append(item)
        elif item is sys.modules:
            self._refuse("sys.modules")
        elif library := library_of(item) if not issubclass(kind, Operand) else None:
            self._foreign_array(library, item)
        elif f"{kind.__module__}.{kind.__name__}" in allowed.VALUES:
            pass
        elif kind is np.void or not issubclass(kind, np.generic | np.dtype):
            self._object(item)

    def _require_pure(self, module: str | None, name: str) -> None:
        if package(module) == "numpy":
            self.attributes[name].add(("read", ()))  # `shape(x)` reads `x.shape`
        elif name in allowed.REFLECTIVE and package(module) != "hybrid":
            self._is_reflective = True
        if not allowed.is_pure(module, name):
            self._refuse(f"{module}.{name}")

    def _routine(self, item: Any) -> None:
        if type(item) is allowed.CACHED and not is_library(item.__module__):
            self._add(self.guards.watch("{1}({0})", item, _cached))
        elif type(item) is BuiltinMethodType and not isinstance(item.__self__, ModuleType | None):
            self.attributes[item.__name__].add(("read", ()))
            self._add([item.__self__])
        elif type(item) is not np.ufunc:
            home = getattr(getattr(item, "__wrapped__", None), "__globals__", {"__name__": item.__module__})
            self._require_pure(home["__name__"], item.__name__)
        elif item.__name__.endswith("(vectorized)"):
            self._refuse("a ufunc that calls Python")

    def _foreign_array(self, library: Library, item: object) -> None:
        """Its own library may have computed with it, as NumPy may with an array."""
        try:
            array = library.borrow(item)
        except (HybridError, BufferError):
            self._refuse(f"a {type(item).__name__} that its library is tracing")
            return
        if array.flags.writeable and isinstance(array, np.ndarray):
            self.loans.append(partial(library.borrow, item))
        elif array.flags.writeable:
            self._refuse("another library's GPU array")
        if not is_library(type(item).__module__):
            self._object(item)

    def _function(self, function: FunctionType) -> None:
        module, code = function.__globals__.get("__name__"), function.__code__
        # A public function that reads our settings is read as the user's code is, and that guards them.
        if is_library(module) and code.co_qualname != "get_context":
            if self._execution.ran(code):
                self._require_pure(module, code.co_qualname)
            held = (GuardSet().variable(function, name) for name in code.co_freevars)
            self._add(each for each in held if _may_be_the_users(each))
            if table := vars(function):
                self._namespaces[id(function)] = _Namespace(function, table, True, _WRAPPED)
            return
        self.functions.append(function)
        self._namespaces[id(function)] = _Namespace(function, vars(function), False)
        self.guards.watch("{0}.__code__", function)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                self._add([self.guards.watch(f"{{0}}.{defaults}", function)])
        for inner in with_inner(code):
            ran = [use for use in uses(inner) if not self._only_executed or self._execution.ran(inner, use.line)]
            self._scan(function, ran)

    def _scan(self, function: FunctionType, found: Iterable[Use]) -> None:
        """A module that only stands before a dot is not searched, so `np.exp` does not bring in `np.random`."""
        module: dict[str, Any] | None = None
        for kind, name, how, _, then, keys in found:
            table, module = module, None
            self._name = name
            if kind == "import":
                self._import(name, function.__globals__.get("__package__"))
                continue
            if kind == "attribute":
                self.attributes[name].add((how, keys))
                self._is_reflective |= name in ("__dict__", "__getattribute__")
                self._constructs |= name == "__class__"
                if name in allowed.BACK_DOORS:
                    self._refuse("the interpreter's own state")
                if table is None:
                    continue
            elif kind == "cell" and name not in function.__code__.co_freevars:
                continue  # a variable of the function itself
            if how != "read" and not self._is_consulted(how, keys, _load(function, table, name, GuardSet())):
                continue
            value = self.guards.nested(_load(function, table, name, self.guards), keys)
            if type(value) is ModuleType and then and package(value.__name__) == "hybrid":
                getattr(value, then, None)  # we import each name when it is first used
            if type(value) is ModuleType and then in vars(value):
                module = vars(value)
            else:
                self._add([value, vars(value) if type(value) is SimpleNamespace and then == "__repr__" else None])

    def _import(self, name: str, home: str | None) -> None:
        name = resolve_name(name, home) if home and name.count(".") else name
        for path in accumulate(name.split("."), "{}.{}".format):
            if (module := self.guards.entry(sys.modules, path)) is MISSING:
                self._refuse("a module that has not been imported")
            self._add([module])

    def _is_consulted(self, how: How, keys: _Keys, value: object) -> bool:
        """Whether a result may depend on a value that is used in this way."""
        if self._is_total or how == "read":
            return True
        if how == "update":
            return not all(type(leaf) in allowed.NUMBERS_AND_TEXT for leaf in _leaves(GuardSet().nested(value, keys)))
        return hasattr(type(value), "__set__") if how == "store" else not isinstance(value, list | set | deque | IOBase)

    def _class(self, kind: type) -> None:
        for base in (*kind.__mro__[:-1], *type(kind).__mro__[:-2]):
            if id(base) in self._namespaces:
                continue
            if allowed.is_native(base):
                self._require_pure(base.__module__, base.__qualname__)
            else:
                table = gc.get_referents(vars(base))[0]
                self._namespaces[id(base)] = _Namespace(base, table, is_library(base.__module__))
                self._stock |= _stock(base)[0]

    def _object(self, item: Any) -> None:
        kind = type(item)
        is_stock = package(kind.__module__) == "hybrid"
        for base in kind.__mro__:
            if base in allowed.CONTAINERS:
                self._add(self.guards.watch(allowed.CONTAINERS[base], item, base))
            elif base in allowed.WRAPPERS:
                parts = allowed.WRAPPERS[base]
                self._add([getattr(item, part) for part in parts] if parts else gc.get_referents(item))
                if base is kind:
                    return
            elif allowed.is_native(base) and base not in allowed.STATELESS and not isinstance(item, tuple):
                self._refuse(f"a {kind.__module__}.{kind.__qualname__}")
                return
        bases = [base for base in kind.__mro__ if not allowed.is_native(base)]
        table = object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else {}
        space = _Namespace(item, table, is_stock, frozenset().union(*(_stock(base)[0] for base in bases)))
        space.is_sealed = isinstance(item, Operand) or (is_stock and "__wrapped__" in table)
        space.is_reflected = any(self._execution.ran(code) for base in bases for code in _stock(base)[1])
        if not (space.is_sealed and is_stock):
            self._class(kind)
        if isinstance(item, Operand):
            self.tensors.append(item)
            self._add([getattr(item, "base", None)])
        for base in bases:  # our own classes keep their caches in slots
            if "__slots__" in vars(base) and package(base.__module__) != "hybrid":
                space.slots |= {name: slot for name, slot in vars(base).items() if type(slot) is MemberDescriptorType}
        self._namespaces[id(item)] = space

    def _follow(self, space: _Namespace) -> None:
        slots = {name: _slot(space.owner, slot) for name, slot in space.slots.items()}
        for name, value in [*space.table.items(), *slots.items()]:
            ways = {keys for how, keys in self.attributes.get(name, ()) if self._is_consulted(how, keys, value)}
            if space.is_sealed and name[0] == "_" and (space.is_library or name in space.stock):
                ways = set()
            is_implied = (name, ()) not in space.followed and self._is_implied(space, name, value)
            for keys in (keys for keys in [*ways, *[()] * is_implied] if (name, keys) not in space.followed):
                space.followed.add((name, keys))
                self._pending.append((self.guards.nested(value, keys), name))
                if name in slots:
                    self.guards.watch("{2}({0}, {1})", space.owner, space.slots[name], _slot)
                elif not (space.is_library and isinstance(space.owner, type)) or ways or _is_users_function(value):
                    self.guards.entry(space.table, name)

    def _is_implied(self, space: _Namespace, name: str, value: object) -> bool:
        """Whether an attribute may be read without the user's code spelling its name."""
        owner, is_special = space.owner, name[:2] == "__"
        if space.is_sealed and name in ("__wrapped__", "hybrid_owner"):
            self.has_kernels |= self._into_kernels and hasattr(owner, "hybrid_source")
            return not hasattr(owner, "hybrid_source") or self._into_kernels or "interpret" in self.attributes
        if space.is_sealed:
            is_public = name[0] != "_" or not space.is_library
            return name == "requires_grad" or (self._is_reflective and is_public and name not in space.stock)
        if isinstance(owner, type):
            if self._execution.is_known and type(value) is FunctionType:
                return self._execution.ran(value.__code__) or (self.has_kernels and name == "__call__")
            if name in _CONSTRUCTORS:
                return self._constructs or self._is_reflective
            if name in self._stock and name not in ("__dict__", "__weakref__", "__doc__", "__slots__"):
                return not is_special or callable(value)
            is_method = callable(value) or isinstance(value, property | classmethod)
            return not space.is_library and (is_method if is_special else self._is_reflective)
        if isinstance(owner, ModuleType):
            is_public = name in space.table.get("__all__", space.table) if space.is_library else not is_special
            return name == "__getattr__" or (self._is_reflective and is_public and not is_special)
        if space.is_library:
            return (name in space.stock and callable(owner)) or (space.is_reflected and _may_be_a_member(value))
        return name in space.stock or self._is_open(space) or (space.is_reflected and _may_be_a_member(value))

    def _is_open(self, space: _Namespace) -> bool:
        """Whether any of an object's attributes may be read."""
        if self._is_reflective or (space.is_reflected and not _is_ours(space.owner)):
            return True
        if type(space.owner) is not SimpleNamespace or "==" not in self.attributes:
            return False
        count = sum(type(each) is SimpleNamespace for each in self._seen.values())
        return id(SimpleNamespace) in self._seen or count > 1

    def _finish(self) -> None:
        """Guards what must stay absent, and what the arrays hold."""
        names = {name for name, hows in self.attributes.items() if hows != {("store", ())}}
        if self.generators and (self._is_reflective or not allowed.GENERATOR_STATE.isdisjoint(self.attributes)):
            self._name = ""
            self._refuse("the state of a generator of random numbers")
        for space in self._namespaces.values():
            owner, table = space.owner, space.table
            if isinstance(owner, type) and not space.is_library:
                self.guards.watch("len({0})", table)  # a special method may be added
            if not isinstance(owner, type | ModuleType | FunctionType) and not space.is_library:
                self.guards.watch("type({0})", owner)
                if type(owner).__dictoffset__:
                    self.guards.watch("{0}.__dict__", owner)
            if space.is_library and not isinstance(owner, ModuleType | Operand) and not space.is_reflected:
                continue
            if not space.is_sealed and (space.is_reflected or self._is_open(space)):
                self.guards.watch("(*{0},)", table, key=None if not space.is_library else object())
            elif absent := {*names, *space.stock}.difference(table):
                key = object() if space.is_library else ("absent", id(table))
                self.guards.watch("{0}.isdisjoint({1})", table.keys(), absent, key=key)
        if names & {"isEnabledFor", "getEffectiveLevel"}:
            self.guards.watch("{0}()", _log_levels)
        if id(len) in self._seen or names & {"shape", "ndim", "size"}:
            for tensor in self.tensors:
                self.guards.watch("{0}.shape == {1}", tensor, tensor.shape, key=("shape", id(tensor)))
        for tensor in self.tensors if "device" in names else ():
            self.guards.watch("{0}.device", tensor)
        for array in self.arrays:
            self.guards.watch("{0}", array, is_array=True)
        for loan in self.loans:
            self.guards.watch("{0}()", loan, key=("loan", id(loan.args[0])), is_array=True)
            for name in names.intersection(dir(loan.args[0])):
                if name in ("bernoulli", "multinomial", "grad") or name[-1] == "_" != name[0]:
                    self._name = name
                    self._refuse("another library's random numbers or state")


def _load(function: FunctionType, module: dict[str, Any] | None, name: str, guards: GuardSet) -> object:
    value = guards.variable(function, name) if module is None else guards.entry(module, name)
    return guards.entry(vars(builtins), name) if value is MISSING else value


@cache
def _stock(kind: type) -> tuple[frozenset[str], list[CodeType]]:
    """The names in the code of a library's class and its helpers, and that part of it which lists attributes."""
    if not allowed.is_pure(kind.__module__, kind.__qualname__):  # the user's code is read, and any other must not run
        return frozenset(), []
    members = [getattr(each, "fget", getattr(each, "__func__", each)) for each in vars(kind).values()]
    functions = [each for each in members if type(each) is FunctionType]
    home = functions[0].__globals__ if functions else {}
    functions += [each for each in home.values() if type(each) is FunctionType and each.__globals__ is home]
    codes = [code for each in functions for code in with_inner(each.__code__)]
    listing = [code for code in codes if {"vars", "__dict__"} & {*code.co_names} and code.co_name != "__setattr__"]
    return frozenset(vars(kind)).union(*(code.co_names for code in codes)), listing


def _leaves(value: object, depth: int = 4) -> Iterator[object]:
    if depth and type(value).__module__ in ("builtins", "collections") and isinstance(value, _NESTED):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _is_users_function(value: object) -> bool:
    return type(value) is FunctionType and not is_library(value.__globals__.get("__name__"))


def _is_ours(value: object) -> bool:
    return any(package(base.__module__) == "hybrid" for base in type(value).__mro__)


def _may_be_a_member(value: object) -> bool:
    """Our own code goes through a model's attributes only to find its cells and parameters."""
    return value is None or (type(value) in _NESTED and not value) or any(map(_is_ours, _leaves(value)))


def _may_be_the_users(value: object) -> bool:
    """Of what a library's function holds in its closure."""
    return isinstance(value, list | tuple | Operand) or (callable(value) and not isinstance(value, BuiltinMethodType))


def _cached(function: Any) -> tuple[object, ...]:
    """The function inside an `lru_cache`, and the results that it holds."""
    parts = [each for each in gc.get_referents(function) if each is not vars(function)]
    parts = [part for each in parts for part in ((*each, *each.values()) if type(each) is dict else [each])]
    return tuple(sorted((each for each in parts if type(each).__name__ != "_lru_list_elem"), key=id))


def _log_levels() -> tuple[object, ...]:
    manager = logging.root.manager
    return manager.disable, logging.root.level, *[getattr(each, "level", 0) for each in manager.loggerDict.values()]


def _slot(owner: object, slot: MemberDescriptorType) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING
