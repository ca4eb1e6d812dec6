"""How numba and numba.cuda type and lower the calls of `numba_ir`: once for each signature, not at every use."""

from collections.abc import Callable, Sequence
from typing import Any

from numba.core import ir, types

from hybrid.runtime.numba_ir import Callee, Translation, is_temporary

Emit = Callable[[Any, list[Any]], Any]  # from an LLVM builder and the arguments


class CalleeType(types.Callable, types.Dummy):  # type: ignore[misc]
    """`define` takes the operands' types, and gives the signature and what emits the call."""

    def __init__(self, name: str, define: Callable[[tuple[Any, ...]], tuple[Any, Emit]]) -> None:
        self._define = define
        self._signatures: dict[tuple[Any, ...], Any] = {}
        self.emitters: dict[int, Emit] = {}  # by the identity of a signature
        super().__init__(name)  # numba tells types apart by their names

    def get_call_type(self, _: Any, operands: tuple[Any, ...], __: Any) -> Any:
        if (signature := self._signatures.get(operands := tuple(operands))) is None:
            signature, emit = self._define(operands)
            self._signatures[operands], self.emitters[id(signature)] = signature, emit
        return signature

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, _: Any) -> Any:
        return self


def builtin_type(function: Callable[..., Any], target: Any) -> CalleeType:
    """For one of Python's operators, as this target context of numba's has it."""

    def define(operands: tuple[Any, ...]) -> tuple[Any, Emit]:
        kind = target.typing_context.resolve_value_type(function)
        signature = kind.get_call_type(target.typing_context, operands, {})
        return signature, target.get_function(kind, signature)

    return CalleeType(f"{function!r} for {type(target).__name__}", define)


def infer_types(
    inferer: Any, translation: Translation, arguments: Sequence[Any], type_of: Callable[[Callee], CalleeType]
) -> tuple[Any, Any, Any]:
    """The types of the variables, the result and the calls. One pass finds them, since definitions precede uses."""
    for position, (name, kind) in enumerate(zip(translation.function.arg_names, arguments, strict=True)):
        inferer.seed_argument(name, position, kind)
    for name, callee in translation.callees.items():
        inferer.seed_type(name, type_of(callee))
    inferer.build_constraint()
    for constraint in inferer.constraints.constraints:
        constraint(inferer)
    return inferer.unify()  # type: ignore[no-any-return]


class Lowering:
    """A mixin for numba's lowering, which would print each instruction and keep more values in memory."""

    builder: Any
    context: Any
    fndesc: Any

    def _find_singly_assigned_variable(self) -> None:
        self._singly_assigned_vars = set(filter(is_temporary, self.fndesc.typemap))
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_block(self: Any, block: Any) -> None:
        *assignments, terminator = block.body
        typemap, values = self.fndesc.typemap, self._blk_local_varmap
        for stmt in assignments:
            self.loc, name, value = stmt.loc, stmt.target.name, stmt.value
            if isinstance(value, ir.Expr) and value.op == "call":
                signature = self.fndesc.calltypes[value]
                pairs = zip(value.args, signature.args, strict=True)
                args = [self.context.cast(self.builder, values[arg.name], typemap[arg.name], to) for arg, to in pairs]
                values[name] = typemap[value.func.name].emitters[id(signature)](self.builder, args)
            elif is_temporary(name):
                values[name] = self.lower_assign(typemap[name], stmt)
            else:
                assert typemap[name] is typemap[value.name], f"{name} has several types"
                self.builder.store(values[value.name], self.getvar(name))
        self.lower_inst(terminator)
