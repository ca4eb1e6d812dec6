"""The process-wide settings behind `hybrid.context`."""

import difflib
from collections.abc import Sequence
from typing import Any

from hybrid.dispatch import placement
from hybrid.errors import CompileError, DeviceError
from hybrid.runtime.cuda import device as devices

GRAPH_MODE, PYNATIVE_MODE = 0, 1

# A new value must have its default's type. Only the first four change anything: the rest steer MindSpore's back ends.
_DEFAULTS: dict[str, Any] = {
    "mode": PYNATIVE_MODE,
    "device_target": "CPU",
    "device_id": 0,
    "enable_graph_kernel": True,
    "ascend_config": {},
    "auto_tune_mode": "NO_TUNE",
    "check_bprop": False,
    "compile_cache_path": "",
    "deterministic": "OFF",
    "disable_format_transform": False,
    "enable_auto_mixed_precision": False,
    "enable_compile_cache": False,
    "enable_dump": False,
    "enable_reduce_precision": True,
    "enable_sparse": False,
    "env_config_path": "",
    "gpu_config": {},
    "grad_for_scalar": False,
    "graph_kernel_flags": "",
    "inter_op_parallel_num": 0,
    "jit_config": {},
    "jit_syntax_level": 2,
    "max_call_depth": 1000,
    "max_device_memory": "1024GB",
    "memory_optimize_level": "O0",
    "mempool_block_size": "1GB",
    "op_timeout": 900,
    "precompile_only": False,
    "print_file_path": "",
    "pynative_synchronize": False,
    "reserve_class_name_in_scope": True,
    "runtime_num_threads": 30,
    "save_dump_path": "",
    "save_graphs": False,
    "save_graphs_path": ".",
    "variable_memory_max_size": "0GB",
}
_CHOICES: dict[str, Sequence[Any]] = {
    "mode": (GRAPH_MODE, PYNATIVE_MODE),
    "device_target": ("CPU", "GPU", "Ascend"),
    "deterministic": ("ON", "OFF"),
    "save_graphs": (False, True, 0, 1, 2, 3),
}
_current = dict(_DEFAULTS)


def set_context(**settings: Any) -> None:
    """Changes these settings for the whole process. If one is refused, none changes."""
    for key, value in settings.items():
        _check(key, value)
    wanted = _current | settings
    if settings.keys() & {"device_target", "device_id"}:
        placement.set_target(devices.find(wanted["device_id"]) if wanted["device_target"] == "GPU" else None)
    _current.update(settings)


def get_context(attr_key: str) -> Any:
    _require_known(attr_key)
    return _current[attr_key]


def reset_context() -> None:
    """Puts every setting back to its default."""
    set_context(**_DEFAULTS)


def _require_known(key: str) -> None:
    if key not in _DEFAULTS:
        close = difflib.get_close_matches(str(key), _DEFAULTS, n=1)
        remedy = f"Did you mean `{close[0]}`?" if close else f"Use one of {', '.join(_DEFAULTS)}."
        raise CompileError(f"there is no setting `{key}`", remedy=remedy)


def _check(key: str, value: Any) -> None:
    _require_known(key)
    if key in _CHOICES:
        if not any(type(value) is type(choice) and value == choice for choice in _CHOICES[key]):
            raise CompileError(f"{key} cannot be {value!r}", remedy=f"Use one of {_CHOICES[key]}.")
    elif type(value) is not (kind := type(_DEFAULTS[key])):
        raise CompileError(f"{key} cannot be {value!r}", remedy=f"Give a value of type {kind.__name__}.")
    if key == "device_target" and value not in ("CPU", "GPU"):
        raise DeviceError(f"there is no back end for the device {value!r}", remedy='Use device_target="CPU" or "GPU".')
