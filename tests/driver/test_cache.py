"""The disk cache is never stale and never in the way."""

import errno
import os
import pickle
import re
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import hybrid
from hybrid.driver import cache
from hybrid.errors import Span
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.runtime import store
from tests.conftest import ROOT

KEY, OTHER = "a" * 64, "b" * 64
SHIFT = """
    import sys, hybrid, numpy as np
    OFFSET = int(sys.argv[1])
    for unwanted in sys.argv[2:]:
        sys.modules[unwanted] = None

    def helper(v):
        return v + OFFSET

    @hybrid.kernel
    def shift(x):
        y = output_tensor(x.shape, x.dtype)
        for i in range(x.shape[0]):
            y[i] = helper(x[i])
        return y

    with hybrid.profile() as seen:
        print(shift(np.arange(1_000_000))[-1], seen.compiles, "numba" in sys.modules)
"""
DECAY = """
    import sys, hybrid, numpy as np
    for unwanted in sys.argv[1:]:
        sys.modules[unwanted] = None

    @hybrid.kernel
    def decay(x, rate):
        state = 0.0
        for t in range(x.shape[0]):
            state = rate * state + x[t]
        return state

    with hybrid.profile() as seen:
        print(hybrid.grad(decay)(np.ones(3), 0.5), hybrid.grad(decay, 1)(np.ones(3), 0.5), seen.compiles > 0)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))
    return store.folder()


def test_warm_start_compiles_nothing_and_changes_are_seen(run_python):
    assert run_python(SHIFT, "1", "ml_dtypes", "numba.np.linalg") == "1000000 1 True"
    assert run_python(SHIFT, "1", "hybrid.planning.cpu.planner", "islpy", "astor", "ml_dtypes") == "1000000 0 False"
    assert run_python(SHIFT, "2") == "1000001 1 True"
    assert run_python(SHIFT.replace("v + OFFSET", "v - OFFSET"), "1") == "999998 1 True"


def test_warm_start_differentiates_nothing(run_python):
    assert run_python(DECAY) == "[0.25 0.5  1.  ] 2.0 True"
    assert run_python(DECAY, "hybrid.transforms.autodiff", "islpy", "numba") == "[0.25 0.5  1.  ] 2.0 False"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 processor")
def test_another_processor_has_its_own_entries(run_python):
    run_python(SHIFT, "1")
    assert run_python(SHIFT, "1", NUMBA_CPU_NAME="nehalem") == "1000000 1 True"


def test_eight_processes_race(run_python, tmp_path):
    (tmp_path / "shift.py").write_text("if 1:" + SHIFT)
    program = """
        import subprocess, sys
        children = [subprocess.Popen([sys.executable, sys.argv[1], "1"], stdout=subprocess.PIPE) for _ in range(8)]
        print({child.communicate()[0].split()[0].decode() for child in children})
    """
    assert run_python(program, tmp_path / "shift.py") == "{'1000000'}"
    assert [path.suffix for path in (tmp_path / "cache").rglob("*.*")] == [
        ".entry"
    ] * 3  # the kernel, the entry, the pool


def test_readers_never_see_half_an_entry(folder):
    def churn(number):
        store.write(KEY, bytes([number % 2]) * 200_000)
        return store.read(KEY)

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(churn, range(200))) <= {b"\0" * 200_000, b"\1" * 200_000}


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:40] + b"!" + b[41:], lambda b: b * 2])
def test_damage_is_a_miss(folder, damage):
    store.write(KEY, b"payload" * 9)
    entry = folder / f"{KEY}.entry"
    entry.write_bytes(damage(entry.read_bytes()))
    assert store.read(KEY) is None
    store.write(KEY, b"again")
    assert store.read(KEY) == b"again"


def test_an_entry_under_another_key_is_a_miss(folder):
    store.write(KEY, b"payload")
    (folder / f"{KEY}.entry").rename(folder / f"{OTHER}.entry")
    assert store.read(OTHER) is None


def test_private_to_the_user(folder):
    store.write(KEY, b"payload")
    entry = folder / f"{KEY}.entry"
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(entry.stat().st_mode)) == (0o700, 0o600)
    entry.chmod(0o666)
    assert store.read(KEY) is None


def test_kill_in_mid_write(folder, run_python):
    program = f"""
        import os, signal
        from hybrid.runtime import store
        if not os.fork():
            os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            store.write("{KEY}", b"payload")
        print(os.WTERMSIG(os.wait()[1]))
    """
    assert run_python(program) == str(int(signal.SIGKILL))
    (partial,) = folder.iterdir()
    assert store.read(KEY) is None
    os.utime(partial, (0, 0))
    store.write(KEY, b"payload")
    assert [path.name for path in folder.iterdir()] == [f"{KEY}.entry"]


def test_size_cap_drops_the_least_recently_used_of_our_own_files(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 2500)
    for age, key in enumerate((KEY, OTHER)):
        store.write(key, b"." * 1000)
        os.utime(folder / f"{key}.entry", (age, age))
    (folder / "notes.txt").write_bytes(b"." * 9000)
    store.read(KEY)
    store.write("c" * 64, b"." * 1000)
    assert sorted(path.name[0] for path in folder.iterdir()) == ["a", "c", "n"]


def test_full_disk(folder, run_python):
    # With this limit, writing a file fails as it does on a full disk.
    limit = "\n    import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)"
    limit += "; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run_python(limit + SHIFT, "1") == "1000000 1 True"
    assert not list(folder.iterdir())


@pytest.mark.parametrize("fault", ["read-only", "a file in its place"])
def test_unusable_folder(folder, monkeypatch, fault):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    if fault == "read-only":
        monkeypatch.setattr(store.tempfile, "mkstemp", refuse)
    else:
        folder.parent.write_text("")
    assert hybrid.kernel("def f(x):\n  return x[0] + 1")(np.arange(3)) == 1


def test_the_key_covers_every_package_that_compiling_imports():
    paths = [ROOT / "hybrid" / name for name in cache.SOURCES]
    texts = [file.read_text() for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]
    imported = {name for text in texts for name in re.findall(r"^ *from hybrid\.(\w+)", text, re.M)}
    assert imported == {path.stem for path in paths}


def test_programs_are_spelled_alike_only_if_they_are_alike():
    x, i, span = ir.Buffer("x", DType.FLOAT32, (ir.Const(4),)), ir.Var("i"), Span("f.py", 1, 0, 1, "x")
    zero, yes = ir.Const(0.0, x.dtype), ir.Const(True, DType.BOOL)
    fill = ir.Store(x, (i,), zero)
    bodies = [
        (fill, fill),
        (fill, replace(fill, span=span)),
        (fill, replace(fill, streaming=True)),
        (fill, replace(fill, value=ir.Const(-0.0, x.dtype))),
        (fill, replace(fill, buffer=replace(x, strides=(ir.Const(2),)))),
        (ir.If(yes, (fill, fill)),),
        (ir.If(yes, (fill,), (fill,)),),
        (ir.If(yes, (fill,)), fill),
    ]
    programs = [ir.Program("f", (), (x,), (ir.For(i, ir.Const(0), *x.shape, body),)) for body in bodies]
    programs.append(replace(programs[0], strict=True))
    assert len(set(map(cache.spelled, programs))) == len(programs)
    assert len({cache.spelled(each, with_spans=False) for each in programs}) == len(programs) - 1
    assert cache.spelled(pickle.loads(pickle.dumps(programs[1]))) == cache.spelled(programs[1])
