"""From a call's arguments to a value for each parameter, and from those to a flat `Call`."""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any

import numpy as np

from hybrid.dispatch import trees
from hybrid.dispatch.call import Call
from hybrid.dispatch.operation import MOST_SPECIALISATIONS, Operation, Settings
from hybrid.errors import CompileError
from hybrid.frontends.classify import Kind
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.trees import assignments
from hybrid.runtime.bounded import BoundedCache

_NAMES_A_LIST = re.compile(r"_?(inputs|ins|tensors|args|placeholders|operands|xs|\w+_(list|tensors))")
_NAMES_A_DICT = re.compile(r"_|\w*attr(s|ibutes)\w*|_?(attr|kw|kwargs)")
_Arguments = tuple[Sequence[Any], dict[str, Any]]


class Binder:
    """Each method takes the object that the kernel is bound to, or None, and then the call's arguments."""

    def __init__(
        self, source: Source, signature: inspect.Signature, kind: Kind, has_owner: bool, *options: bool
    ) -> None:
        """`options` are those of `Settings`."""
        parameters = signature.parameters.values()
        if kind == "hybrid" and any(each.kind is each.VAR_KEYWORD for each in parameters):
            raise source.error(source.tree, "`**` parameters are not supported in a kernel", "Name each parameter.")
        self.kind, self._signature, self._has_owner = kind, signature, has_owner
        strict, copies_overlaps, shares_history = options
        self._settings = Settings(source, tuple(signature.parameters), strict, copies_overlaps, shares_history)
        self._bind, self._make = _binding_function(signature), Operation
        if kind != "hybrid":
            from hybrid.dispatch.traced import TracedOperation  # a hybrid function never loads te

            self._make = TracedOperation
        is_plain = kind == "hybrid" and not has_owner and all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self.arity = len(parameters) if is_plain else -1  # of the calls whose arguments need no binding
        self.flat = self._make(self._settings, trees.flatten((None,) * len(parameters))[1])
        self._operations = BoundedCache[trees.TreeDef, Operation](MOST_SPECIALISATIONS)

    @cached_property
    def convention(self) -> "Convention":
        return Convention(self._settings.source, self._signature, self.kind, self._has_owner)

    def bind(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Call:
        leaves, treedef = trees.flatten(self.values(owner, args, kwargs))
        operation = self.flat if treedef == self.flat.treedef else self._operations.get(treedef)
        if operation is None:
            operation = self._operations[treedef] = self._make(self._settings, treedef)
        return Call(operation, leaves, None if out is None else trees.leaves_of(out))

    def values(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """One for each parameter."""
        if self.kind != "hybrid":
            args, kwargs = self.convention.arrange(args, kwargs)
        if self._has_owner:
            args = (owner, *args)
        try:
            return self._bind(*args, **kwargs)
        except TypeError:
            raise self._refusal(args, kwargs) from None

    def declare(self, call: Call) -> Any:
        """The te tensors that a call on te tensors stands for. A program that has no use for te never loads it."""
        from hybrid.frontends.te.hybrid_op import declare
        from hybrid.frontends.traced.translate import run

        settings = self._settings
        named = dict(zip(settings.parameters, trees.unflatten(call.operation.treedef, call.leaves), strict=True))
        return (
            declare(settings.source, named, settings.strict)
            if self.kind == "hybrid"
            else run(settings.source, named)[0]
        )

    def _refusal(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CompileError:
        source, reason = self._settings.source, ""
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            reason = f": {error}"
        remedy = f"Call it as {source.tree.name}({', '.join(self._settings.parameters[self._has_owner :])})."
        return source.error(source.tree, f"wrong arguments for {source.tree.name}{reason}", remedy)


def _binding_function(signature: inspect.Signature) -> Callable[..., tuple[Any, ...]]:
    """It gives its parameters' values, in a tenth of the time of `Signature.bind`. Their names are identifiers."""
    parameters = signature.parameters.values()
    bare = inspect.Signature([Parameter(each.name, each.kind) for each in parameters])
    function = eval(f"lambda {str(bare)[1:-1]}: ({''.join(f'{each.name}, ' for each in parameters)})", {})
    defaults = [each for each in parameters if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in defaults if each.kind is not each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in defaults if each.kind is each.KEYWORD_ONLY}
    return function  # type: ignore[no-any-return]


class Convention:
    """How a call's inputs and attributes reach the parameters of each kind of function.

    An ir_builder function is `f(inputs, attrs)`. The other two kinds have a parameter for each input and attribute.
    Where a function plainly expects the other form, it gets that.
    """

    def __init__(self, source: Source, signature: inspect.Signature, kind: Kind, has_owner: bool) -> None:
        self._kind, parameters = kind, [*signature.parameters.values()][has_owner:]
        self._signature = signature.replace(parameters=parameters)
        self._named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)
        uses = {} if kind == "hybrid" else {each.name: _use_of(each.name, source.tree) for each in self._named}
        first, *others = [*uses.values(), None]
        is_pair = kind == "ir_builder" and first != "tensor" and others in (["dict", None], ["unused", None])
        is_alone = all(each.kind is not each.VAR_POSITIONAL for each in parameters) and len(uses) <= 2
        is_list = first == "list" or (first == "plural" and (kind == "ir_builder" or others[0] == "dict"))
        self._takes_list = is_alone and (is_pair or (is_list and others[0] != "tensor"))
        self._may_take_list = self._takes_list or first in ("list", "plural")
        dicts = [name for name, use in [*uses.items()][1:] if use == "dict" or (self._takes_list and use == "unused")]
        self._dict = dicts[-1] if dicts else None

    def arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any], to_come: Collection[str] = ()) -> _Arguments:
        """The arguments that a traced function is given for a call. Attributes named in `to_come` are added later."""
        args, kwargs = list(map(_as_dict, args)), {name: _as_dict(value) for name, value in kwargs.items()}
        if self._dict and args and isinstance(args[-1], Mapping):
            kwargs[self._dict] = args.pop()
        if args and self._takes_list and not isinstance(args[0], list | tuple):
            count = len(args) if self._dict else next((n for n, arg in enumerate(args) if not _is_tensor(arg)), None)
            args = [args[:count], *args[len(args[:count]) :]]
        elif len(args) > 1 and self._takes_list and self._dict:
            args = [args]
        elif len(args) == 1 and not self._may_take_list and isinstance(args[0], list | tuple):
            lacks_inputs = len(self._unfilled(args, [*kwargs, *to_come])) >= len(args[0]) - 1 > 0
            args = [*args[0]] if lacks_inputs else args
        if self._dict and self._dict not in self._given(args):
            spare = {} if self._takes_any_keyword else {n: kwargs.pop(n) for n in [*kwargs] if not self._has(n)}
            default = self._signature.parameters[self._dict].default
            if spare or default is Parameter.empty:
                kwargs[self._dict] = {**(kwargs.get(self._dict) or {}), **spare}
        if self._takes_list and self._dict in kwargs and len(args) == 1:
            args.append(kwargs.pop(self._dict))  # it may be positional only
        return args, kwargs

    def with_attributes(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], attributes: Mapping[str, Any]
    ) -> _Arguments:
        """Adds a primitive's attributes to a call: by name, and then in order for the parameters that need a value."""
        if self._kind != "hybrid":
            args, kwargs = self.arrange(args, kwargs, attributes)
        given = {*self._given(args), *kwargs}
        unused = {name: value for name, value in attributes.items() if name not in given}
        named = {name: unused.pop(name) for name in [*unused] if self._has(name) or self._takes_any_keyword}
        named |= kwargs
        named |= {each.name: unused.pop(next(iter(unused))) for each in self._unfilled(args, named) if unused}
        if self._dict is None or not unused:
            return args, named
        if self._dict in self._given(args):
            *args, named[self._dict] = args
        return args, named | {self._dict: unused | dict(named.get(self._dict) or {})}

    def _has(self, name: str) -> bool:
        return any(each.name == name for each in self._named)

    def _given(self, args: Sequence[Any]) -> list[str]:
        return [each.name for each in self._named[: len(args)] if each.kind is not each.KEYWORD_ONLY]

    def _unfilled(self, args: Sequence[Any], named: Collection[str]) -> list[Parameter]:
        filled = {*self._given(args), *named, self._dict}
        return [each for each in self._named if each.default is each.empty and each.name not in filled]


def _as_dict(value: Any) -> Any:
    """Only a dict is taken apart into leaves."""
    return dict(value) if isinstance(value, Mapping) else value


def _is_tensor(value: object) -> bool:
    return hasattr(value, "ndim") and not isinstance(value, np.generic)


def _use_of(name: str, tree: ast.FunctionDef) -> str:
    """What a parameter is treated as: "tensor", "list" or "dict"; failing that "plural", "unused" or ""."""
    rebound = [target.lineno for target in assignments([tree]) if target.id == name]
    nodes = [
        node for node in ast.walk(tree) if getattr(node, "lineno", 0) <= min(rebound, default=tree.end_lineno or 0)
    ]
    uses = {_use_in(node, name) for node in nodes}
    for use in ("tensor", "dict", "list"):
        if use in uses:
            return use
    if _NAMES_A_DICT.fullmatch(name):
        return "dict"
    if _NAMES_A_LIST.fullmatch(name):
        return "list" if "item" in uses else "plural"
    return "" if any(_is(node, name) for node in nodes) else "unused"


def _use_in(node: ast.AST, name: str) -> str:
    match node:
        case ast.Attribute(owner, "shape" | "dtype" | "ndim" | "op") if _is(owner, name):
            return "tensor"
        case ast.Subscript(owner, ast.Tuple()) if _is(owner, name):
            return "tensor"
        case ast.Subscript(owner, ast.Constant(int())) | ast.comprehension(iter=owner) if _is(owner, name):
            return "item"
        case ast.Attribute(owner, "get" | "items" | "keys" | "values" | "setdefault") if _is(owner, name):
            return "dict"
        case ast.Subscript(owner, ast.Constant(str())) if _is(owner, name):
            return "dict"
        case ast.Attribute(ast.Subscript(owner, ast.Constant(int())), "shape") if _is(owner, name):
            return "list"
        case ast.Assign([ast.Tuple() | ast.List()], value) if _is(value, name):
            return "list"
    return ""


def _is(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
