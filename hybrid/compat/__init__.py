"""TVM's, AKG's and MindSpore's names, and TVM's built modules. No import is redirected until `install`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from hybrid.compat.names import MODULES, REMEDY, SYNONYMS, LegacyModule, listed_as, module_named
from hybrid.errors import HybridError

__all__ = ["install", "uninstall"]

_PACKAGES = sorted({name.partition(".")[0] for name in (*MODULES, *SYNONYMS)})


class UnsupportedModule(HybridError, ModuleNotFoundError):
    """It has no `name`, or `from tvm import relay` would put Python's own message in place of ours."""


class ShadowingError(HybridError, ImportError, RuntimeError):
    """A real package of the same name is in use."""


class _Importer:
    """A finder and a loader. Their abstract classes would slow every `import hybrid`."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in _PACKAGES:
            return None
        if listed_as(fullname) not in MODULES:
            raise UnsupportedModule(f"`{fullname}` is not supported by hybrid", remedy=REMEDY)
        return ModuleSpec(fullname, self, origin="hybrid.compat", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return module_named(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Names are looked up when they are used."""


_IMPORTER = _Importer()


def install() -> None:
    """Makes `import tvm`, `import akg` and `import mindspore` resolve to hybrid.

    It may be called again. A real package that is installed but not yet imported is hidden.
    """
    for name in _PACKAGES:
        module = sys.modules.get(name)
        if not (module is None or isinstance(module, LegacyModule)):
            origin = getattr(module, "__file__", None) or "elsewhere"
            problem = f"`{name}` is already imported from {origin}, and cannot be replaced"
            remedy = f"Call hybrid.compat.install() before anything imports {name}"
            raise ShadowingError(problem, remedy=f"{remedy}, or use `python -m hybrid.compat`.")
    sys.meta_path[:] = [_IMPORTER, *(finder for finder in sys.meta_path if finder is not _IMPORTER)]


def uninstall() -> None:
    """Later imports find the real packages, if there are any. What has been imported already keeps working."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _IMPORTER]
    for name in [name for name, module in sys.modules.copy().items() if isinstance(module, LegacyModule)]:
        del sys.modules[name]
