"""Ctrl-C, many threads, many calls and a cap on memory. Each must leave the process usable."""

import ctypes
import gc
import os
import signal
import sys
import threading
import tracemalloc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import hybrid
from benchmarks.tables.core import matmul
from hybrid.driver import cache
from hybrid.runtime import interrupts


@hybrid.kernel
def wander(starts):
    """Ends for a start of 0, and for no odd one."""
    steps = output_tensor(starts.shape, "int64")
    for i in parallel(len(starts)):
        at = starts[i]
        while at != 0:
            at = at * 6364136223846793005 + 2
            steps[i] += 1
    return steps


@hybrid.kernel
def series(count):
    total = 0.0
    for i in range(count):
        total += 1 / (i + 1)
    return total


@hybrid.kernel
def sweeps(x, count):
    for _ in range(count):
        for i in range(len(x)):
            x[i] = x[i] * 0.5 + 1
    return x[0]


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def signalled():
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.join()


def only(at):
    return (np.arange(100_000) == at).astype("int64")


@pytest.mark.parametrize(
    ("kernel", "short", "endless", "answer"),
    [
        (wander, [only(-1)], [only(0)], 0),
        (wander, [only(-1)], [only(99_999)], 0),  # a worker's chunk, while the caller waits
        (series, [np.int64(2)], [np.int64(2**62)], 1.5),
        (sweeps, [np.full(9, 2.0), np.int64(1)], [np.full(9, 2.0), np.int64(2**62)], 2),
        (sweeps, [np.full(500_000, 2.0), np.int64(1)], [np.full(500_000, 2.0), np.int64(2**62)], 2),
    ],
)
def test_ctrl_c_stops_a_run(kernel, short, endless, answer):
    kernel(*short)
    with pytest.raises(KeyboardInterrupt), signalled():
        kernel(*endless)
    assert np.max(kernel(*short)) == answer


def test_a_handler_that_returns_lets_the_run_go_on_and_may_call_kernels():
    seen = []

    def handler(*_):
        seen.append(series(np.int64(1)))
        if len(seen) == 2:
            raise TimeoutError
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

    series(np.int64(1))
    signal.signal(signal.SIGINT, handler)
    with pytest.raises(TimeoutError), signalled():
        series(np.int64(2**62))
    assert seen == [1, 1]


def test_ctrl_c_leaves_other_threads_running_and_the_process_can_exit(run_python):
    program = """
        import signal, threading, time, hybrid
        count = hybrid.kernel("def f(n):\\n  while n != 0:\\n    n = np.int64(n) * 3 + 2\\n  return n")
        count(0)
        thread = threading.Thread(target=count, args=(1,), daemon=True)
        thread.start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            count(1)
        except KeyboardInterrupt:
            time.sleep(0.05)
            print(thread.is_alive())
    """
    assert run_python(program, HYBRID_CACHE_DIR=os.environ["HYBRID_CACHE_DIR"]) == "True"


def test_only_loops_that_may_be_long_poll():
    small = np.ones((8, 8), "float32")
    assert "interrupted" not in hybrid.kernel(matmul).compile(small, small).source
    assert sweeps.compile(np.ones(9), np.int64(1)).source.count("interrupted") == 1


def test_a_loop_is_charged_for_the_length_that_an_argument_gives_it():
    @hybrid.kernel
    def passes(x, length, count):
        for _ in range(count):
            for i in range(1, length):
                x[i] = x[i - 1] * 0.5 + x[i]

    lines = passes.compile(np.ones(10**7), 9, 9).source.splitlines()
    charges = [line for line in lines if "budget_left = budget_left -" in line]
    assert any("length" in charge for charge in charges)


def test_ctrl_c_anywhere_in_a_compile():
    def compile_with_signal(seed, calls):
        def count_down(*_):
            nonlocal calls
            if (calls := calls - 1) == 0:
                signal.raise_signal(signal.SIGINT)

        kernel = hybrid.kernel(f"def f(x):\n  s = {seed}\n  for i in range(len(x)):\n    s += x[i]\n  return s")
        sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code.co_name == "__init__" and count_down())
        try:
            kernel.compile(np.arange(99))
            calls_made = -calls
        except KeyboardInterrupt:
            calls_made = None
        finally:
            sys.setprofile(None)
        assert kernel(np.arange(99)) == 4851 + seed
        return calls_made

    compile_with_signal(1000, 0)
    total = compile_with_signal(1001, 0)
    for tenths in (1, 3, 5, 7, 9):
        assert compile_with_signal(1001 + tenths, total * tenths // 10) is None
    assert gc.isenabled()


def test_a_deferred_interrupt_arrives_at_the_end():
    finished = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        finished.append(True)
    assert finished and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_compiling_leaves_a_native_handler_in_place():
    system, heard = ctypes.CDLL(None), []
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(heard.append)
    system.signal(signal.SIGINT, handler)
    assert hybrid.kernel("def f(x):\n  return x + 77")(1) == 78
    system["raise"](signal.SIGINT)
    assert heard == [signal.SIGINT]


def test_eight_threads_compile_at_once_in_a_new_process(run_python):
    program = """
        import hybrid, numpy as np
        from concurrent.futures import ThreadPoolExecutor

        def job(n):
            kernel = hybrid.kernel(f"def f(x):\\n  s = {n}\\n  for i in range(len(x)):\\n    s += x[i]\\n  return s")
            return kernel(np.ones(300_000, "int64")) - n

        with ThreadPoolExecutor(8) as threads:
            print(*set(threads.map(job, range(8))))
    """
    assert run_python(program) == "300000"


def test_calls_and_dropped_kernels_keep_no_memory():
    x, kernel = np.ones(9), hybrid.kernel("def f(x, a, n):\n  return x[0] * a + n")
    kernel(x, np.float32(2), 2**40)
    references = sys.getrefcount(x)
    tracemalloc.start()
    for n in range(20_000):
        kernel(x, np.float32(n), 2**40 + n)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 50_000 and sys.getrefcount(x) == references
    code = weakref.ref(kernel.compile(x, np.float32(2), 2**40)._build)
    del kernel
    cache._loaded.clear()
    gc.collect()
    assert code() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_cap_on_memory(run_python):
    program = """
        import resource, hybrid, numpy as np

        @hybrid.kernel
        def output(n):
            return output_tensor((n,), "int8")

        @hybrid.kernel
        def temporary(at):
            table = allocate((2**31,), "int8")
            table[at[0]] = 1
            return table[at[1]]

        output.compile(2**31), temporary.compile(np.arange(2)), output(9)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, resource.RLIM_INFINITY))
        for call in (lambda: output(2**31), lambda: temporary(np.arange(2)), lambda: output(10)):
            try:
                call()
            except MemoryError:
                print(len(output(9)))
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        print(len(output(10)))
    """
    assert run_python(program).split() == ["9", "9", "9", "10"]
