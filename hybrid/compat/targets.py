"""Target strings as objects. Code is always made for this machine, whatever options a target has."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self

from hybrid.compat.modules.devices import cpu, device
from hybrid.errors import DeviceError

__all__ = ["Target", "arm_cpu", "create", "cuda", "current_target"]

_ENTERED: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class Target:
    """From a string such as "llvm -mcpu=skylake", a dict with a "kind", or another target."""

    def __init__(self, target: Any, host: Any = None) -> None:
        self.attrs: dict[str, Any]
        if isinstance(target, Mapping):
            self.attrs = dict(target)
            name, host = self.attrs.pop("kind", None), host or self.attrs.pop("host", None)
        else:
            name, *options = str(target).split() or [""]
            pairs = (option.lstrip("-").partition("=") for option in options)
            self.attrs = {key: value or "1" for key, _, value in pairs}
        found = device(name)
        self.kind, self.target_name = SimpleNamespace(name=name, device_type=found.device_type), name
        self.keys = ["cpu"] if found == cpu() else [name, "gpu"]
        self.host: Target | None = getattr(target, "host", None) if host is None else Target(host)
        self.mcpu = self.attrs.get("mcpu", "")
        self.max_num_threads = int(self.attrs.get("max_num_threads", 1024))
        self.thread_warp_size = int(self.attrs.get("thread_warp_size", 1 if found == cpu() else 32))

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost `with` block."""
        if not (_ENTERED.get() or allow_none):
            raise DeviceError("there is no current target", remedy="Use one in a `with` block.")
        return _ENTERED.get()[-1] if _ENTERED.get() else None

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])

    def __repr__(self) -> str:
        return " ".join([self.kind.name, *(f"-{key}={value}" for key, value in self.attrs.items())])


create, current_target = Target, Target.current


def cuda(model: str = "unknown", *options: object, **named: object) -> Target:
    return Target(f"cuda -model={model}")


def arm_cpu(model: str = "unknown", options: object = None) -> Target:
    return Target(f"llvm -device=arm_cpu -model={model}")
