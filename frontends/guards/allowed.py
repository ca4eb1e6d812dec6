"""The list of what can be guarded. Code and objects that are not the user's own, and are not here, cannot be."""

import sys
import types
from abc import ABC
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import cache, cached_property, partial
from operator import attrgetter, itemgetter, methodcaller
from re import Pattern
from typing import Generic, TypeVar

import numpy as np

_WHOLLY_PURE = """__future__ abc bisect cmath collections contextlib copy dataclasses enum fractions functools heapq
    itertools json math ml_dtypes numbers operator pprint re reprlib string struct textwrap types typing warnings"""
# Packages whose functions depend on their arguments alone, with the names that are the exceptions.
_PURE = dict.fromkeys(_WHOLLY_PURE.split(), "") | {
    "builtins": "__import__ breakpoint eval exec globals input open",
    "hybrid": "get_global_func get_num_threads load_module profile",
    "numpy": "_datasource _npyio_impl ctypeslib datetime64 fromfile geterr matlib memmap random",
    "statistics": "NormalDist kde_random",
}
# Other packages, with the only names that are pure, or that merely write a log.
_PARTLY_PURE = {
    "argparse": "Namespace _AttributeHolder",
    "logging": "critical debug error exception getLogger info log warning",
    "pathlib": "PurePath _Flavour _PosixFlavour",
    "posixpath": "basename dirname join splitext",
    "scipy": "linalg special",
}
_THIRD_PARTY = """IPython _pytest cupy ipykernel jax jaxlib matplotlib numba pandas pytest sklearn tensorflow torch
    tqdm"""
# The search does not read the code of these. It reads any other package as it does the user's own code.
_LIBRARIES = {*sys.stdlib_module_names, *_PURE, *_PARTLY_PURE, *_THIRD_PARTY.split()} - {"__main__"}

# With one of these, code can read an attribute whose name it does not spell.
REFLECTIVE = {"asdict", "astuple", "attrgetter", "copy", "deepcopy", "dir", "getattr", "hasattr", "replace", "vars"}
REFLECTIVE |= {"__dict__", "__getattribute__", "methodcaller"}
# Attributes that lead to the interpreter's own state.
BACK_DOORS = {"__builtins__", "__closure__", "__globals__", "__subclasses__", "__traceback__", "cache_info", "gi_frame"}
# With one of these, code can read or set a generator's state, which drawing nothing from it would not show.
GENERATOR_STATE = {"bit_generator", "_bit_generator", "spawn", "seed", "manual_seed", "initial_seed", "dumps", "dump"}
GENERATOR_STATE |= {"get_state", "set_state", "getstate", "setstate", "__getstate__", "__setstate__", "clone_state"}

CACHED = type(cache(len))
ROUTINES = (types.BuiltinFunctionType, np.ufunc, type(np.concatenate), CACHED)
NUMBERS_AND_TEXT = frozenset({bool, int, float, complex, str, bytes, type(None)})
# Classes written in C whose instances never change, or keep all of their state in `__dict__`.
STATELESS = NUMBERS_AND_TEXT | {
    *(object, range, Pattern, types.SimpleNamespace, Generic, TypeVar, types.UnionType),
    *(types.EllipsisType, types.NotImplementedType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(namedtuple("Row", "field"))["field"])),
    *(attrgetter, methodcaller, type(vars(ABC)["_abc_impl"])),
}
VALUES = {
    "datetime.date",
    "datetime.datetime",
    "datetime.timedelta",
    "inspect.Signature",
    "torch.device",
    "torch.dtype",
}
# Those that hold other objects, with the guard that gives them.
CONTAINERS = dict.fromkeys((list, set, deque, OrderedDict), "(*{1}.__iter__({0}),)") | {
    dict: "(*dict.keys({0}), *dict.values({0}))",
    defaultdict: "({0}.default_factory,)",
}
# Those that hold objects for good: in these attributes, or else where only the garbage collector sees them.
WRAPPERS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((tuple, frozenset, slice, types.MappingProxyType, itemgetter), ()),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), ()),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    **dict.fromkeys((types.MethodDescriptorType, types.WrapperDescriptorType), ("__objclass__",)),
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    types.GenericAlias: ("__origin__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
}


def package(module: object) -> str:
    return str(module).partition(".")[0]


def is_library(module: object) -> bool:
    return package(module) in _LIBRARIES


@cache
def is_pure(module: str | None, name: str) -> bool:
    """Of a function or a class, by its qualified name."""
    top, *path = f"{module}.{name}".split(".")
    if top.removeprefix("_") in _PURE or top in _PURE:  # `_operator` is the C half of `operator`
        return is_library(top) and set(path).isdisjoint(_PURE.get(top, "").split())
    return path[0] in _PARTLY_PURE.get(top, "").split()


def is_native(kind: type) -> bool:
    """Whether a class is written in C, so that its instances may have state which is no attribute."""
    immutable = 1 << 8
    return bool(kind.__flags__ & immutable) or getattr(vars(kind).get("__new__"), "__self__", None) is kind
