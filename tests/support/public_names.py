"""Lists the public names and signatures. `python3 dev.py names` writes the list to docs/names.txt."""

import ast
import enum
import inspect
import pkgutil
import textwrap
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType

import hybrid
from hybrid.compat.names import MODULES, SYNONYMS, module_named
from hybrid.ops.catalogue import Operator

LISTING = Path(__file__).parents[2] / "docs" / "names.txt"
HEADER = """\
Every public name of hybrid, with its signature. Later releases only add to this list. Anything else may change.
api.md leads to the pages that explain the names.

A class also has the members of the classes after its `<`. One with no arguments in brackets is not made by calling it.
An operator's class shows its settings and then its inputs. `*args` and `*values` are operands, given by position.\
"""

# Classes that users meet only as results. Their members are public, and their names and constructors are not.
RESULTS = {
    "k.compile": "hybrid.dispatch.kernel:Compiled",
    "explain": "hybrid.explain.report:Report",
    "profile": "hybrid.runtime.profiling:Profile",
    "profile().launches": "hybrid.runtime.profiling:Launch",
    "jit": "hybrid.tracing.jit.jit:Jit",
    "grad": "hybrid.tracing.grad.functions:Gradient",
    "vjp()[1]": "hybrid.tracing.grad.functions:Pullback",
    "lower": "hybrid.compat.modules:IRModule",
    "build": "hybrid.compat.modules:Module",
    "a module's time_evaluator": "hybrid.compat.modules:BenchmarkResult",
    "tune": "hybrid.driver.tuning:Tuning",
    "tune().trials": "hybrid.driver.tuning:Trial",
}

# Members that have no underscore only because another of our packages uses them.
INTERNAL = {
    "Kernel": "hybrid_owner hybrid_source hybrid_strict",
    "Tensor": "has_memory is_scalar is_weak owns_memory root settle steps storage trace viewed wrap",
    "Parameter": "name_after",
    "NDArray": "storage",
    "_Function": "function settings",
    "Gradient": "argnums function",
    "LayerNorm": "layer_norm",
    "HybridError": "span",
    "Node": "replace stored_fields",
    "Allocate": "of",
    "PrimFunc": "arguments",
    "Operation": "root_axes",
    "ExternOp": "code",
    "Schedule": "after inputs producers",
    "Stage": "position refusal restart",
    "IRModule": "lowered",
    "Report": "of",
    "Trial": "machine steps",
}

# Classes that have a name for `isinstance` alone.
NOT_CONSTRUCTED = {
    *("HybridError", "BufferVar", "NDArray", "TunedModule", "DataType", "ForKind", "PrimExpr", "Stmt"),
    *("Operation", "Stage", "Split", "Fuse", "Singleton", "TensorIntrin", "TensorSlice"),
}


def spelled(value):
    """The same in every release of Python and NumPy."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool | int | float | str | tuple | None):
        return repr(value)
    return getattr(value, "__name__", "...")


def signature(function, is_method=False):
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    return str(
        inspect.Signature(_bare(each) for each in parameters if each.name[0] != "_" or each.kind.name[:3] == "VAR")
    )


def constructor(kind):
    """What follows the name of a class."""
    family = {each.__name__ for each in kind.__mro__ if each is kind or each.__name__ not in ("PrimExpr", "Stmt")}
    if family & NOT_CONSTRUCTED or kind is hybrid.te.Tensor:
        return ""
    return "()" if kind.__init__ is object.__init__ else signature(kind.__init__, is_method=True)


def _bare(parameter):
    text = type("Default", (), {"__repr__": lambda _: spelled(parameter.default)})()
    default = parameter.empty if parameter.default is parameter.empty else text
    return parameter.replace(annotation=parameter.empty, default=default)


def wrapped(lead, names):
    indent = " " * (len(lead) - len(lead.lstrip()) + 4)
    return textwrap.wrap(f"{lead}{' '.join(sorted(names))}", 120, subsequent_indent=indent) if names else []


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "hybrid"


def attributes(kind):
    """Those that its methods give an instance, and its fields."""
    found = set(vars(kind).get("__annotations__", ()))
    for method in vars(kind).values():
        if isinstance(method, FunctionType) and inspect.unwrap(method).__code__.co_filename.endswith(".py"):
            for node in ast.walk(ast.parse(f"if 1:\n{textwrap.indent(inspect.getsource(method), ' ')}")):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    found |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return found


class Lister:
    def __init__(self):
        self.lines, self.hidden = [HEADER], set()
        self.names, self.modules = {}, {}  # public paths, by identity and by a module's own name

    def text(self):
        return "\n".join(self.lines) + "\n"

    def module(self, path, module):
        self.lines += ["", f"[{path}]"]
        members = {name: getattr(module, name) for name in sorted(module.__all__)}
        for name, value in members.items():
            if name in (getattr(value, "__name__", None), getattr(value, "name", None)):
                self.names.setdefault(id(value), f"{path}.{name}")
        inner, shared = {}, defaultdict(list)
        for name, value in members.items():
            first = f"{path}.{name}" if isinstance(value, int) else self.names.setdefault(id(value), f"{path}.{name}")
            if (home := first.removesuffix(f".{name}")) == first:
                self.lines.append(f"{name} = {first}")
            elif home != path:
                shared[home].append(name)
            elif isinstance(value, ModuleType):
                inner[f"{path}.{name}"] = value
            elif isinstance(value, type) and issubclass(value, Operator):
                called = signature(value.function).strip("()").split(", ")
                inputs = [each for each in called if each.partition("=")[0] not in value.settings.parameters]
                self.lines.append(f"{name}{value.settings}({', '.join(inputs).removesuffix(', *')})")
            elif isinstance(value, type) and is_ours(value):
                self.kind(f"class {name}{constructor(value)}", value)
            elif callable(value) and not isinstance(value, type):
                self.lines.append(name + signature(value))
            else:
                self.lines.append(f"{name} = {'numpy.' * isinstance(value, type)}{spelled(value)}")
        for home, names in shared.items():
            self.lines += wrapped(f"as in {home}: ", names)
        self.modules[module.__name__] = path
        for each in inner.items():
            self.module(*each)

    def kind(self, title, kind):
        """A base that has no public name is listed as part of the class."""
        own, bases = [kind], []
        for base in kind.__mro__[1:-1]:
            if not any(issubclass(each, base) for each in bases):
                (bases if id(base) in self.names or not is_ours(base) else own).append(base)
        self.lines.append(" < ".join([title, *(self.names.get(id(base), base.__name__) for base in bases)]))
        members = {}
        for part in own[::-1]:
            members |= dict.fromkeys(attributes(part)) | dict(vars(part))
        hidden = {(part.__name__, name) for part in kind.__mro__ for name in INTERNAL.get(part.__name__, "").split()}
        self.hidden |= {each for each in hidden if each[1] in members}
        plain = []
        for name, value in sorted(members.items()):
            if (name.startswith("_") and name != "__call__") or any(name == each for _, each in hidden):
                continue
            if isinstance(value, FunctionType | classmethod | staticmethod):
                self.lines.append(f"    {name}{signature(getattr(kind, name), isinstance(value, FunctionType))}")
            else:
                plain.append(name)
        self.lines += wrapped("    attributes: ", plain)


def listed():
    lister = Lister()
    lister.module("hybrid", hybrid)
    lister.module("hybrid.te.hybrid", hybrid.te.hybrid)
    lister.lines += ["", "[results]"]
    for source, path in RESULTS.items():
        lister.kind(f"of {source}", pkgutil.resolve_name(path))
    lister.lines += ["", "[after hybrid.compat.install(), with the signatures that TVM, AKG and MindSpore give them]"]
    for name in sorted(MODULES):
        homes = [home for home in MODULES[name].homes if home in lister.modules]
        others = set(dir(module_named(name))).difference(*(import_module(home).__all__ for home in homes))
        lead = f"{name}: " + "".join(f"all of {lister.modules[home]}; " for home in homes)
        lister.lines += wrapped(lead, others) or [lead.rstrip("; ")]
    lister.lines += [f"{synonym} = {name}" for synonym, name in sorted(SYNONYMS.items())]
    return lister


if __name__ == "__main__":
    LISTING.write_text(listed().text())
