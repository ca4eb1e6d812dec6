"""Finding CUDA's compiler wherever it came from, and saying what is wrong when it cannot serve."""

import sys
from dataclasses import replace
from importlib import metadata

import pytest

from hybrid import DeviceError
from hybrid.runtime.cuda import toolchain
from tests.support.block_forms import built
from tests.support.simulating import module_of

pathfinder = pytest.importorskip("cuda.pathfinder")


@pytest.fixture
def kernel():
    """In a process that has not looked for the compiler yet."""
    toolchain.installed.cache_clear()
    toolchain._bridge.cache_clear()
    return module_of(built("strided_phase")[0]).kernels[0]


def test_pip_need_not_know_of_the_libraries(kernel, monkeypatch):
    known = metadata.version

    def version(name):
        if name.startswith(("nvidia", "cuda")):
            raise metadata.PackageNotFoundError(name)
        return known(name)

    monkeypatch.setattr(metadata, "version", version)
    assert toolchain.binary(kernel, (8, 0)).cubin.startswith(b"\x7fELF")
    assert toolchain.installed().cuda[0] in (12, 13)


def test_a_missing_library_is_named(kernel, monkeypatch):
    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(f"Failure finding lib{name}.so")

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    with pytest.raises(DeviceError, match=r"(?s)libnvvm\.so.*pip install.*\[cuda\].*CUDA_HOME"):
        toolchain.assemble(kernel)


def test_packages_that_do_not_import_together_are_no_bug_of_ours(kernel, monkeypatch):
    monkeypatch.delattr("hybrid.runtime.cuda.numba_bridge", raising=False)
    monkeypatch.setitem(sys.modules, "hybrid.runtime.cuda.numba_bridge", None)
    with pytest.raises(DeviceError, match="compiler cannot be loaded: import of"):
        toolchain.assemble(kernel)


def test_a_card_that_is_too_old_is_refused(kernel):
    with pytest.raises(DeviceError, match=r"7\.0, and hybrid needs 7\.5"):
        toolchain.ptx(kernel, (7, 0))


@pytest.mark.parametrize(
    ("compiler", "driver", "refusal"),
    [
        ((12, 9), 12000, None),
        ((12, 9), 13000, None),
        ((13, 5), 13000, None),
        ((13, 0), 12080, r"(?s)supports CUDA 12\.8, but the compiler is that of CUDA 13\.0.*\[cuda12\]"),
        ((12, 9), 11080, r"(?s)CUDA 11\.8, and hybrid needs 12\.0.*525"),
    ],
)
def test_a_driver_needs_only_the_compilers_major_version(compiler, driver, refusal, monkeypatch):
    found = replace(toolchain.installed(), cuda=compiler)
    monkeypatch.setattr(toolchain, "installed", lambda: found)
    if refusal:
        with pytest.raises(DeviceError, match=refusal):
            toolchain.require_support("T4", (7, 5), driver)
    else:
        toolchain.require_support("T4", (7, 5), driver)
