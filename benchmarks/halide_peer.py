"""Halide, under each of its CPU autoschedulers, compiled for the exact shapes.

A search takes seconds, so its result is kept on disk as a shared library. Linking one needs `cc`.
"""

import ast
import ctypes
import hashlib
import inspect
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import halide as hl
import numpy as np
import platformdirs

import hybrid
from benchmarks import report
from benchmarks.rows import Row
from benchmarks.tables import halide_pipelines
from hybrid.dispatch.kernel import bind, result_types

# On a chain of twenty stencils this search takes many minutes, even with a beam of one.
ENDLESS = {("heat", "Adams2019")}
TYPE_CODES = {"i": 0, "u": 1, "f": 2}


_ERRORS: list[str] = []
# The default handler aborts, and an autoscheduler may choose tiles that reach outside an input.
_ERROR_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(lambda _, text: _ERRORS.append(text.decode()))


class _Buffer(ctypes.Structure):
    """halide_buffer_t."""

    _fields_ = (
        ("device", ctypes.c_uint64),
        ("device_interface", ctypes.c_void_p),
        ("host", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("dimensions", ctypes.c_int32),
        ("dim", ctypes.POINTER(ctypes.c_int32)),
        ("padding", ctypes.c_void_p),
    )


def _axes(x: np.ndarray) -> list[tuple[int, int]]:
    """Each extent and stride, in Halide's order."""
    return [(extent, stride // x.itemsize) for extent, stride in zip(x.shape, x.strides, strict=True)][::-1]


def _described(x: np.ndarray) -> _Buffer:
    dim = (ctypes.c_int32 * (4 * x.ndim))(*(word for axis in _axes(x) for word in (0, *axis, 0)))
    return _Buffer(code=TYPE_CODES[x.dtype.kind], bits=8 * x.itemsize, lanes=1, dimensions=x.ndim, dim=dim)


def _library(name: str, write_object: Callable[[str], None], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    source = ast.dump(ast.parse(inspect.getsource(halide_pipelines)))
    key = repr((name, source, metadata.version("halide"), str(hl.get_host_target()), report.cores()))
    folder = platformdirs.user_cache_path("hybrid-benchmarks", ensure_exists=True)
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write_object(f"{scratch}/code.o")
            subprocess.run(["cc", "-shared", "-o", "code.so", "code.o"], cwd=scratch, check=True)
            Path(scratch, "code.so").replace(path)
    return ctypes.CDLL(str(path), mode)


@cache
def _load_runtime() -> None:
    """One for all the pipelines, so that they share their threads."""
    runtime = _library(
        "runtime", lambda path: hl.compile_standalone_runtime(path, hl.get_host_target()), ctypes.RTLD_GLOBAL
    )
    runtime.halide_set_num_threads(len(report.cores()))
    runtime.halide_set_error_handler(_ERROR_HANDLER)


def _fix_layout(buffer: hl.OutputImageParam, x: np.ndarray) -> None:
    for axis, (extent, stride) in enumerate(_axes(x)):
        buffer.dim(axis).set_bounds(0, extent).set_stride(stride).set_estimate(0, extent)


def _compile(row: str, autoscheduler: str, inputs: Sequence[np.ndarray], output: np.ndarray, path: str) -> None:
    hl.load_plugin(str(next(Path(hl.install_dir()).glob(f"lib*/libautoschedule_{autoscheduler.lower()}.*"))))
    parameters = [hl.ImageParam(hl.Buffer(x).type(), x.ndim) for x in inputs]
    result = halide_pipelines.PIPELINES[row](*map(halide_pipelines.Input, parameters, [x.shape[::-1] for x in inputs]))
    for buffer, x in zip([*parameters, result.output_buffer()], [*inputs, output], strict=True):
        _fix_layout(buffer, x)
    result.set_estimates([(0, extent) for extent, _ in _axes(output)])
    pipeline, target = hl.Pipeline(result), hl.get_host_target().with_feature(hl.TargetFeature.NoRuntime)
    settings = {"parallelism": str(len(report.cores()))}
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(autoscheduler, settings))
    pipeline.compile_to_object(path, parameters, "pipeline", target)


class Pipeline:
    """Compiled by its first call, for the shapes of that call."""

    def __init__(self, name: str, autoscheduler: str, row: Row) -> None:
        self._name, self._autoscheduler, self._row = name, autoscheduler, row
        self._buffers: list[_Buffer] = []

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        if not self._buffers:
            self._load(inputs)
        output = np.empty(self._shape, self._row.dtype)
        for buffer, x in zip(self._buffers, [*inputs, output], strict=True):
            buffer.host = x.ctypes.data
        if self._function(*map(ctypes.byref, self._buffers)):
            raise RuntimeError(_ERRORS.pop())
        return output

    def _load(self, inputs: Sequence[np.ndarray]) -> None:
        if (self._name, self._autoscheduler) in ENDLESS:
            raise TimeoutError("its search takes too long")
        if self._name not in halide_pipelines.PIPELINES:
            raise NotImplementedError("Halide cannot express it")
        _load_runtime()
        self._shape = result_types(bind(hybrid.kernel(self._row.kernel), inputs))[0].shape
        output = np.empty(self._shape, self._row.dtype)
        name = repr((self._name, self._autoscheduler, [(x.dtype, _axes(x)) for x in inputs]))
        self._function = _library(name, partial(_compile, self._name, self._autoscheduler, inputs, output)).pipeline
        self._buffers = list(map(_described, [*inputs, output]))
