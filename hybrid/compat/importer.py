"""Makes the modules of the table when they are imported."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from hybrid.compat.names import MODULES, REMEDY, SYNONYMS, LegacyModule, listed_as, module_named
from hybrid.errors import HybridError

PACKAGES = sorted({name.partition(".")[0] for name in (*MODULES, *SYNONYMS)})


class UnsupportedModule(HybridError, ModuleNotFoundError):
    """It has no `name`, or `from tvm import relay` would put Python's own message in place of ours."""


class ShadowingError(HybridError, ImportError, RuntimeError):
    """A real package of the same name is in use."""


class Importer(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in PACKAGES:
            return None
        if listed_as(fullname) not in MODULES:
            raise UnsupportedModule(f"`{fullname}` is not supported by hybrid", remedy=REMEDY)
        return ModuleSpec(fullname, self, origin="hybrid.compat", is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return module_named(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Names are looked up when they are used."""

    def install(self) -> None:
        for name in PACKAGES:
            module = sys.modules.get(name)
            if not (module is None or isinstance(module, LegacyModule)):
                origin = getattr(module, "__file__", None) or "elsewhere"
                problem = f"`{name}` is already imported from {origin}, and cannot be replaced"
                remedy = f"Call hybrid.compat.install() before anything imports {name}"
                raise ShadowingError(problem, remedy=f"{remedy}, or use `python -m hybrid.compat`.")
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def uninstall(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        for name in [name for name, module in sys.modules.copy().items() if isinstance(module, LegacyModule)]:
            del sys.modules[name]


IMPORTER = Importer()
