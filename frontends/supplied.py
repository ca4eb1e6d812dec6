"""The modules that a function may use without importing them, such as `tvm`."""

from types import ModuleType


class Namespace(ModuleType):
    """A module that finds each of its names on first use."""


SUPPLIED_MODULES: dict[str, Namespace] = {}  # they show the public interface, so the package `hybrid` fills this in
