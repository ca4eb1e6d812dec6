"""What all of TVM's tree nodes have in common, and how they print."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, SupportsIndex, TypeVar, overload

from hybrid.errors import HybridError, Span, user_span
from hybrid.frontends.tir.datatypes import element_of, spelled
from hybrid.ir.dtypes import BOOL
from hybrid.ir.operators import OPERATORS

T = TypeVar("T")
_AS_IN_PYTHON = ("Add", "Sub", "Div", "Mod", "EQ", "NE", "LT", "LE", "GT", "GE")
_INFIX = {"Mul": "*", "And": " && ", "Or": " || "}
_INFIX |= {name: f" {OPERATORS[name.lower()].symbol} " for name in _AS_IN_PYTHON}
_HEADINGS = ("Allocate", "MatchBuffer", "AttrStmt", "LetStmt", "AssertStmt")  # their bodies are not indented
_KINDS = ("", ' "parallel"', ' "vectorized"', ' "unroll"', ' "thread_binding"')


class Node:
    """A node is hashed by identity, and never changed once it is made."""

    span: Span | None = None

    def stored_fields(self) -> dict[str, Any]:
        """All but its span, in the order that its constructor sets them."""
        return {name: value for name, value in vars(self).items() if name != "span"}

    def same_as(self, other: object) -> bool:
        return self is other

    def replace(self, **fields: object) -> Self:
        """A copy with other values, which are taken as they are, in some of its fields."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **fields)
        return changed

    def __copy__(self) -> Self:
        return self.replace()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """`frontends/stored` tells `copyreg` how to pickle the classes that it knows. This is reached for any other."""
        raise unsupported(self)

    def __str__(self) -> str:
        return "\n".join(_Printer(typed=True).lines(self)) if type(self).__repr__ is Node.__repr__ else repr(self)

    def __repr__(self) -> str:
        return "\n".join(_Printer(typed=False).lines(self))


class Stmt(Node): ...


class PrimType(Node):
    def __init__(self, dtype: object) -> None:
        self.dtype = spelled(dtype)


class PointerType(Node):
    def __init__(self, element_type: PrimType, storage_scope: str = "") -> None:
        self.element_type, self.storage_scope = element_type, storage_scope


class _EitherSequence:
    """Programs treat TVM's sequences as lists as often as tuples, so they compare with and join to both."""

    __slots__ = ()

    def __eq__(self: Any, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self: Any, other: Iterable[Any]) -> Any:
        return (Slice if isinstance(other, list) or isinstance(self, list) else Array)([*self, *other])

    def __radd__(self: Any, other: Iterable[Any]) -> Any:
        return (Slice if isinstance(other, list) or isinstance(self, list) else Array)([*other, *self])


class Slice(_EitherSequence, list[T]):
    """A part of an Array. As in TVM it is a list, which a program may go on to change."""


class Array(_EitherSequence, tuple[T, ...]):
    __slots__ = ()
    __hash__ = tuple.__hash__

    @overload  # type: ignore[override]
    def __getitem__(self, key: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> Slice[T]: ...
    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Slice(found) if isinstance(key, slice) else found

    def __repr__(self) -> str:
        return repr(list(self))

    def __copy__(self) -> Self:
        return self


def listed(value: Any) -> list[Any]:
    """For an argument that may be one item, several, or None."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


class StorageError(HybridError, ValueError, RuntimeError):
    """Something cannot be saved, or a file cannot be loaded."""


def unsupported(value: object) -> StorageError:
    remedy = "Give schedules, tensors, expressions and statements, with numbers and strings, in lists and dicts."
    return StorageError(f"cannot save a {type(value).__name__}", user_span(), remedy)


def _class_of(node: object) -> str:
    return type(node).__name__ if isinstance(node, Node) else ""


def _number(constant: Any) -> str:
    element = element_of(constant.dtype)
    if element is BOOL:
        return str(bool(constant.value))
    digits = f"{constant.value:g}" if element.is_float else str(constant.value)
    return digits if constant.dtype == "int32" else f"{digits}{constant.dtype[0]}{8 * element.size}"


class _Printer:
    """In the style of TVM 0.8, and for people: nothing parses it.

    Every node prints itself through it, so it knows the classes by name, as `ast.NodeVisitor` does.
    """

    def __init__(self, typed: bool) -> None:
        """If `typed`, a variable shows its dtype where it is first mentioned."""
        self._typed = typed
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()

    def _name(self, var: Any) -> str:
        """Variables that share a name are told apart."""
        if var not in self._names:
            name, number = var.name, 0
            while name in self._taken:
                number += 1
                name = f"{var.name}_{number}"
            self._names[var] = name
            self._taken.add(name)
        return self._names[var]

    def _list(self, items: Iterable[object]) -> str:
        return ", ".join(map(self.text, items))

    def text(self, node: Any) -> str:
        text = self.text
        match kind := _class_of(node):
            case "Var" | "SizeVar":
                is_new = self._typed and node not in self._names
                return f"{self._name(node)}: {node.dtype}" if is_new else self._name(node)
            case "IntImm" | "FloatImm":
                return _number(node)
            case "StringImm":
                return f'"{node.value}"'
            case _ if kind in _INFIX:
                return f"({text(node.a)}{_INFIX[kind]}{text(node.b)})"
            case "Min" | "Max" | "FloorDiv" | "FloorMod":
                return f"{kind.lower()}({text(node.a)}, {text(node.b)})"
            case "Not":
                return f"!{text(node.a)}"
            case "Cast" | "ImplicitCast":
                return f"cast({node.dtype}, {text(node.value)})"
            case "Select":
                return f"select({self._list([node.condition, node.true_value, node.false_value])})"
            case "Let":
                return f"let {text(node.var)} = {text(node.value)} in {text(node.body)}"
            case "Call" if node.op.name == "hybrid.check":
                return f"@hybrid.check({self._list(node.args[3:])})"
            case "Call":
                arguments = [self._name(arg.data) if _class_of(arg) == "Buffer" else text(arg) for arg in node.args]
                return f"@{node.op.name}({', '.join([*arguments, f'dtype={node.dtype}'])})"
            case "Ramp":
                return f"ramp({text(node.base)}, {text(node.stride)}, {node.lanes})"
            case "Broadcast":
                return f"broadcast({text(node.value)}, {node.lanes})"
            case "ProducerLoad" | "ProducerStore":
                return f"{node.producer.name}[{self._list(node.indices)}]"
            case "BufferLoad" | "BufferStore":
                return f"{self._name(node.buffer.data)}[{self._list(node.indices)}]"
            case "Load" | "Store":
                always = _class_of(node.predicate) == "IntImm" and node.predicate
                guard = "" if always else f" if {text(node.predicate)}"
                return f"{self._name(node.buffer_var)}[{text(node.index)}{guard}]"
            case "Range":
                return f"range(min={text(node.min)}, ext={text(node.extent)})"
            case "IterVar":
                parts = [text(node.var), text(node.dom) if node.dom else "", node.thread_tag]
                return f"iter_var({', '.join(filter(None, parts))})"
            case "Buffer":
                layout = f", strides=[{self._list(node.strides)}]" if node.strides else ""
                return f"{self._name(node.data)}: Buffer({node.dtype}, [{self._list(node.shape)}]{layout})"
            case "":
                return f"[{self._list(node)}]" if isinstance(node, tuple | list) else str(node)
        fields = ", ".join(f"{name}={text(value)}" for name, value in node.stored_fields().items() if name != "dtype")
        return f"{kind}({fields or getattr(node, 'dtype', '')})"

    def _suite(self, header: str, body: Any, closed: bool = True) -> Iterator[str]:
        yield f"{header} {{"
        yield from (f"  {line}" for line in self.lines(body))
        if closed:
            yield "}"

    def lines(self, node: Any) -> Iterator[str]:
        text = self.text
        match _class_of(node):
            case "PrimFunc":
                name = (node.attrs or {}).get("global_symbol", "")
                yield from self._suite(f"primfn{f' {name}' if name else ''}({self._list(node.arguments)})", node.body)
            case "SeqStmt":
                for part in node.seq:
                    yield from self.lines(part)
            case "For":
                kind = f' "{node.thread_binding.thread_tag}"' if node.thread_binding is not None else _KINDS[node.kind]
                yield from self._suite(f"for ({self._list([node.loop_var, node.min, node.extent])}){kind}", node.body)
            case "While":
                yield from self._suite(f"while {text(node.condition)}", node.body)
            case "IfThenElse":
                yield from self._suite(f"if {text(node.condition)}", node.then_case, closed=node.else_case is None)
                if node.else_case is not None:
                    yield from self._suite("} else", node.else_case)
            case "BufferStore" | "ProducerStore" | "Store":
                yield f"{text(node)} = {text(node.value)}"
            case "Evaluate":
                yield text(node.value)
            case "Prefetch":
                yield f"prefetch({node.buffer.name}, {text(node.bounds)})"
            case "Break" | "Continue":
                yield _class_of(node).lower()
            case "Allocate":
                pointer = node.buffer_var
                scope = (pointer.type_annotation and pointer.type_annotation.storage_scope) or "global"
                yield f"allocate({self._name(pointer)}, {node.dtype}, {text(node.extents)}), storage_scope = {scope};"
            case "MatchBuffer":
                yield f"{text(node.buffer)} = {self._name(node.source.data)}{text(node.starts)};"
            case "AttrStmt":
                yield f'attr [{text(node.node)}] "{node.attr_key}" = {text(node.value)};'
            case "LetStmt":
                yield f"let {text(node.var)} = {text(node.value)}"
            case "AssertStmt":
                yield f"assert({text(node.condition)}, {text(node.message)})"
            case _:
                yield text(node)
        if _class_of(node) in _HEADINGS:
            yield from self.lines(node.body)
