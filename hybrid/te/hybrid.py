"""`te.hybrid`: hybrid functions under TVM's names, and schedules printed back as hybrid functions."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybrid.dispatch.kernel import Kernel, script
from hybrid.errors import CompileError
from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.frontends.te.printing import as_script
from hybrid.frontends.te.schedule import Schedule

HYBRID_GLOBALS = SUPPLIED

__all__ = ["HYBRID_GLOBALS", "HybridModule", "build", "script"]
__all__ += sorted(SUPPLIED)


class HybridModule:
    """A hybrid function as text. It is called as a kernel is, on arrays or on te tensors."""

    def __init__(self, src: str | None = None, name: str | None = None) -> None:
        self.name = name
        self._text, self._kernel = src, None if src is None else self._compiled(src)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._kernel is None:
            raise _empty()
        return self._kernel(*args, **kwargs)

    def get_source(self) -> str:
        if self._text is None:
            raise _empty()
        return self._text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Adds `.py` to a path that lacks it."""
        Path(f"{os.fspath(path).removesuffix('.py')}.py").write_text(self.get_source(), encoding="utf-8")

    def load(self, path: str | os.PathLike[str]) -> None:
        """The file is Python, and is run."""
        text = Path(path).read_text(encoding="utf-8")
        self._text, self._kernel = text, self._compiled(text)

    def _compiled(self, text: str) -> Kernel:
        kernel = Kernel(text, func_type="hybrid")
        self.name = self.name or kernel.hybrid_source.tree.name
        return kernel


def build(sch: Schedule, inputs: Sequence[Any], outputs: Sequence[Any], name: str = "hybrid_func") -> HybridModule:
    """The schedule's loops as a hybrid function, which takes the inputs and returns the outputs."""
    return HybridModule(as_script(lower_schedule(sch, [*inputs, *outputs], name), len(inputs)), name)


def _empty() -> CompileError:
    return CompileError("this module holds no function", remedy="Call `load`, or give it source text.")


def __getattr__(name: str) -> Any:
    if name not in SUPPLIED:
        raise AttributeError(f"module 'te.hybrid' has no attribute {name!r}")
    return SUPPLIED[name]
