"""`python -m hybrid`, and the table that a profile prints."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hybrid
from hybrid import selftest
from hybrid.__main__ import main
from hybrid.runtime import host, store, threads
from hybrid.runtime.profiling import Launch, Profile
from tests.conftest import ROOT

KEY, OTHER_KEY = "a" * 64, "b" * 64


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A cache that was pointed at somebody's home folder."""
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_info(home, capsys, gpu):
    store.write(KEY, bytes(1 << 20))
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    assert re.findall(r"^\w+", report, re.M) == ["hybrid", "packages", "CPU", "threads", "GPU", "CUDA", "cache"]
    facts = [f"numpy {np.__version__}", host.target().cpu, gpu.name, str(home), "1 entry (1.0 MiB)"]
    assert [fact for fact in facts if fact not in report] == []
    assert re.search(rf"threads +{hybrid.get_num_threads()};", report)


def test_info_goes_on_past_a_wrong_setting(home):
    settings = os.environ | {"HYBRID_NUM_THREADS": "many", "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-B", "-m", "hybrid", "info"], env=settings, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr == ""
    assert f"from 1 to {threads.MOST_THREADS}" in done.stdout and "0 entries" in done.stdout
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("cache -h", 0), ("", 2), ("cache", 2), ("clear", 2), ("selftest --size 7", 2)],
)
def test_usage(arguments, status, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code == status and "usage: python -m hybrid" in capsys.readouterr()[bool(status)]


def test_selftest_reports_each_failure_and_goes_on(capsys, gpu, monkeypatch):
    right = selftest.CASES["column sum"]
    cases = {"wrong": replace(right, loss=lambda x: x.sum()), "refused": replace(right, expected=lambda x: open(x))}
    monkeypatch.setattr(selftest, "CASES", cases | {"right": right})
    assert main(["selftest", "--size", "8"]) == 1
    report = capsys.readouterr().out
    assert re.findall(r"^(cpu|cuda:0)|  (WRONG|FAILED|ok)\b", report, re.M) == [
        *[("cpu", ""), ("", "WRONG"), ("", "FAILED"), ("", "ok")],
        *[("cuda:0", ""), ("", "WRONG"), ("", "FAILED"), ("", "ok")],
    ]
    assert report.endswith("4 of 6 checks failed.\n")
    assert main(["selftest", "cuda:99"]) == main(["selftest", "tpu"]) == 1


def test_clearing_removes_only_our_own_files(home, capsys):
    store.write(KEY, b"code")
    folder = store.folder()
    (abandoned := folder / f"{KEY}.old.partial").touch()
    os.utime(abandoned, (0, 0))
    (folder / f"{'c' * 64}.entry").mkdir()
    theirs = [home / "thesis.tex", home / f"{KEY}.entry", folder / "notes.entry", folder / f"{KEY}.entry.bak"]
    theirs += [folder / f"{'c' * 64}.entry" / f"{KEY}.entry"]
    for path in theirs:
        path.write_text("mine")
    (link := folder / f"{OTHER_KEY}.entry").symlink_to(theirs[0])
    (folder / "home").symlink_to(home)
    assert main(["cache", "clear"]) == 0 and "Removed 2 entries" in capsys.readouterr().out
    assert store.read(KEY) is None and not abandoned.exists()
    assert [path.read_text() for path in (*theirs, link)] == ["mine"] * 6


def test_clearing_follows_a_cache_that_was_moved(home):
    (home / "big disk").mkdir()
    store.folder().symlink_to(home / "big disk")
    store.write(KEY, b"code")
    assert main(["cache", "clear"]) == 0
    assert store.folder().is_symlink() and list(store.folder().iterdir()) == []


def test_clearing_leaves_an_entry_that_is_being_written(home, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (main(["cache", "clear"]), replace(*paths)))
    store.write(KEY, b"code")
    assert store.read(KEY) == b"code"


def test_clearing_nothing_makes_nothing(home):
    assert main(["cache", "clear"]) == 0 and list(home.iterdir()) == []


def test_clearing_goes_on_past_a_file_that_it_cannot_remove(home, monkeypatch, capsys):
    def refusing(path, unlink=Path.unlink, **options):
        if path.name.startswith(KEY):
            raise PermissionError(13, "Permission denied", str(path))
        unlink(path, **options)

    store.write(KEY, b"code")
    store.write(OTHER_KEY, b"code")
    monkeypatch.setattr(Path, "unlink", refusing)
    assert main(["cache", "clear"]) == 1 and "Permission denied" in capsys.readouterr().err
    assert (store.read(KEY), store.read(OTHER_KEY)) == (b"code", None)


def test_a_profile_prints_as_a_table():
    launches = [Launch("add", "cpu", 2e-6), Launch("two\nlines", "cuda", 1.5), Launch("add", "cpu", 0.499998)]
    assert str(Profile(launches, 1)).split("\n") == [
        "kernel      device  calls      total       mean  fastest  share",
        "two\\nlines  cuda        1     1.50 s     1.50 s   1.50 s    75%",
        "add         cpu         2  500.00 ms  250.00 ms  2.00 us    25%",
        "3 launches in 2.00 s; 1 compile",
    ]
    assert str(Profile()) == "0 launches; 0 compiles"


def test_a_reader_may_stop_early(home):
    command, settings = [sys.executable, "-B", "-m", "hybrid", "info"], os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
