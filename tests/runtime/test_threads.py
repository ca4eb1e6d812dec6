"""Kernels in a host program: Python threads, child processes, faults, and how many cores are used."""

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid.codegen.cpu.abi import Header
from hybrid.runtime import host
from hybrid.runtime import threads as thread_pool
from hybrid.runtime.host import container_quota

linux_only = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")

TRIPLE = """
        import os, sys, threading, time, hybrid, numpy as np

        @hybrid.kernel
        def triple(x):
            y = output_tensor(x.shape, x.dtype)
            for i in range(x.shape[0]):
                y[i] = 3 * x[i]
            return y

        def right(seed, kernel=triple):
            x = np.arange(1_000_000) + seed
            return bool((kernel(x) == 3 * x).all())

        def workers():
            return sum(thread.name.startswith("hybrid") for thread in threading.enumerate())
"""


@pytest.fixture
def restored_threads():
    before = hybrid.get_num_threads()
    yield
    hybrid.set_num_threads(before)


@hybrid.kernel
def ratios(table, keys, divisors):
    y = output_tensor(keys.shape, "int32")
    for i in range(keys.shape[0]):
        assert divisors[i] < 100, "divisor too large"
        y[i] = table[keys[i]] // divisors[i]
    return y


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_earliest_fault_surfaces_from_any_thread(restored_threads, threads):
    hybrid.set_num_threads(threads)
    table, keys, divisors = np.int32([10, 20]), np.zeros(400_000, "int32"), np.ones(400_000, "int32")
    assert "threads" in ratios.explain(table, keys, divisors)
    for array, at, value, error, message in [
        (divisors, 399_999, 100, AssertionError, "divisor too large"),
        (divisors, 300_000, 0, ZeroDivisionError, r"// divisors\[i\]"),
        (keys, 200_000, -3, IndexError, "index -3 is out of range for axis 0 of `table`, of length 2"),
        (keys, 100_000, 2, IndexError, "index 2 is"),
    ]:
        array[at] = value
        for _ in range(20):
            with pytest.raises(error, match=message):
                ratios(table, keys, divisors)
    assert_array_equal(ratios(table, keys * 0, divisors * 0 + 5), 2)


def test_same_bits_for_any_thread_count_and_alignment(restored_threads):
    @hybrid.kernel
    def sums(x, labels):
        total, bins = 0.0, output_tensor((7,), x.dtype)
        for i in range(x.shape[0]):
            total += x[i]
        for i in range(x.shape[0]):
            bins[labels[i]] += x[i]
        return total, bins

    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal(1_000_003, "float32"), rng.integers(0, 7, 1_000_003)
    seen = set()
    for threads in (1, 2, 3, 8):
        hybrid.set_num_threads(threads)
        for shift in range(5):
            moved = np.concatenate([np.zeros(shift, "float32"), x])[shift:]
            seen.add(b"".join(result.tobytes() for result in sums(moved, labels)))
    assert len(seen) == 1


def test_python_threads_compile_run_and_resize_at_once(restored_threads):
    sources = [f"def f(x):\n  s = {n}\n  for i in range(len(x)):\n    s += x[i]\n  return s" for n in range(3)]
    kernels, x = list(map(hybrid.kernel, sources)), np.arange(500_000)

    def job(number):
        if number % 50 == 49:
            hybrid.set_num_threads(1 + number % 4)
        return kernels[number % 3](x) - number % 3

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(job, range(600))) == {x.sum()}


def test_a_running_kernel_releases_the_gil(run_python):
    program = """
        import threading, hybrid, numpy as np

        @hybrid.kernel
        def work(state, x):
            state[0] = 1
            for _ in range(200):
                for i in range(1, x.shape[0]):
                    x[i] = (x[i - 1] * 31 + state[1]) % 1001
            state[0] = x[-1] + 2

        state, x = np.zeros(2, "int64"), np.zeros(200_000, "int64")
        work.compile(state, x)
        thread = threading.Thread(target=work, args=(state, x))
        thread.start()
        seen_running = False
        while thread.is_alive():
            seen_running |= bool(state[0] == 1)
        print(seen_running)
    """
    assert run_python(program) == "True"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_run_kernels_while_the_parent_does(run_python, method):
    program = f"""{TRIPLE}
        def child(seed, kernel):
            return right(seed, kernel) and workers() == 1

        if __name__ == "__main__":
            import multiprocessing
            right(0)
            done = threading.Event()
            def busy():
                while not done.is_set():
                    assert right(1)
            thread = threading.Thread(target=busy)
            thread.start()
            with multiprocessing.get_context(sys.argv[1]).Pool(2, maxtasksperchild=1) as children:
                print(all(children.starmap_async(child, [(n, triple) for n in range(3)], 1).get(120)))
            done.set()
    """
    assert run_python(program, method, HYBRID_NUM_THREADS="2") == "True"


def test_kernels_take_torchs_threads_and_children_still_run(run_python):
    pytest.importorskip("torch")
    program = f"""{TRIPLE}
        import torch
        from hybrid.runtime import pool_program, threads
        from ctypes import c_int64

        def wakings():
            return c_int64.from_address(threads.pool().address + pool_program.EPOCH).value

        torch.set_num_threads(2)
        x = torch.arange(1_000_000)
        assert torch.equal(hybrid.to_torch(triple)(x), 3 * x) and right(0) and wakings() == 0
        if not os.fork():
            os._exit(not (right(1) and wakings() == 1 and (3 * x).sum() == 3 * x.sum()))
        assert os.wait()[1] == 0 and right(2) and wakings() == 0
        torch.set_num_threads(1)
        print(right(3), wakings())
    """
    assert run_python(program, HYBRID_NUM_THREADS="2") == "True 1"


def test_a_child_that_imports_us_leaves_the_team_of_its_parent_alone(run_python):
    pytest.importorskip("torch")
    program = """
        import os, signal, torch
        torch.set_num_threads(2)
        x = torch.arange(1_000_000) * 3
        if not os.fork():
            signal.alarm(60)
            import hybrid
            tripled = hybrid.kernel("def f(x):\\n    return 3 * x")(x)
            os._exit(int(tripled[-1] != 3 * x[-1]))
        print(os.wait()[1])
    """
    assert run_python(program, HYBRID_NUM_THREADS="2") == "0"


def test_beside_a_blas_pool():
    from benchmarks.tables.core import matmul

    a = (np.arange(300 * 300, dtype="float32") % 5).reshape(300, 300)
    kernel = hybrid.kernel(matmul)
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(lambda _: np.array_equal(kernel(a, a), a @ a), range(40)))


@linux_only
def test_idle_workers_sleep_and_leave_when_replaced(run_python):
    program = f"""{TRIPLE}
        def wait_for(condition):
            for _ in range(1000):
                if condition():
                    return True
                time.sleep(0.01)
            return False

        def all_asleep():
            ids = [thread.native_id for thread in threading.enumerate() if thread.name.startswith("hybrid")]
            return all(open(f"/proc/self/task/{{n}}/stat").read().rsplit(")")[-1].split()[0] == "S" for n in ids)

        print(right(0), workers(), wait_for(all_asleep), right(1))
        hybrid.set_num_threads(1)
        print(right(2), wait_for(lambda: workers() == 0))
    """
    assert run_python(program, HYBRID_NUM_THREADS="4").split() == ["True", "3", "True", "True", "True", "True"]


@linux_only
def test_affinity_limits_the_threads(run_python):
    program = f"""{TRIPLE}
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(right(0), hybrid.get_num_threads(), workers())
    """
    assert run_python(program, HYBRID_NUM_THREADS="") == "True 1 0"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000"}, None),
        (
            "4:cpu,cpuacct:/x\n3:memory:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_container_quota(tmp_path, groups, files, cores):
    for name, text in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert container_quota(tmp_path / "groups", tmp_path) == cores


@pytest.mark.parametrize(
    "ours, shared, wanted", [("", "1", 1), ("", "1,4", 1), ("3", "1", 3), ("", "999", 8), ("", "0", 8), ("", "all", 8)]
)
def test_a_worker_process_keeps_to_its_share_of_the_cores(monkeypatch, ours, shared, wanted):
    monkeypatch.setenv("HYBRID_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", shared)
    monkeypatch.setattr(host, "allowed_cores", lambda: 8)
    for name in ("_pool", "_chosen"):
        monkeypatch.setattr(thread_pool, name, None)
    assert hybrid.get_num_threads() == wanted


def test_a_worker_stands_aside_for_a_caller_that_found_the_pool_busy():
    pool, entry = thread_pool.Pool(2), ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)

    def launch(work):
        """Gives the threads that ran its chunks."""
        seen, frame = set(), (ctypes.c_int64 * len(Header))()
        task = entry(lambda *_: (seen.add(threading.get_ident()), work(seen), 0)[-1])
        entry(pool.launch)(ctypes.addressof(frame), ctypes.cast(task, ctypes.c_void_p).value, 32, 1, pool.address)
        return seen

    def held(callers):
        started, finish = threading.Event(), threading.Event()
        done = callers.submit(launch, lambda _: (started.set(), finish.wait(60)))
        assert started.wait(60)
        return lambda: (finish.set(), done.result())

    with ThreadPoolExecutor(2) as callers:
        finish_owner, finish_outsider = held(callers), held(callers)
        finish_owner()
        beside_an_outsider = launch(lambda _: time.sleep(0.002))
        finish_outsider()
    joined = threading.Event()
    alone = launch(lambda seen: joined.set() if len(seen) == 2 else joined.wait(60))
    pool.stop()
    assert (len(beside_an_outsider), len(alone)) == (1, 2)


def test_bad_thread_counts(run_python):
    for count in (0, 2.5, "2", 10**6):
        with pytest.raises(ValueError, match="from 1 to"):
            hybrid.set_num_threads(count)
    program = """
        import hybrid
        try:
            hybrid.get_num_threads()
        except hybrid.HybridError as error:
            print(error)
    """
    assert run_python(program, HYBRID_NUM_THREADS="many").startswith("HYBRID_NUM_THREADS is 'many'")


def test_unsafe_hint_warns_with_the_tensor_and_two_iterations():
    def smear(x):
        for i in parallel(1, x.shape[0]):
            x[i] += x[i - 1]
        for i in parallel(x.shape[0]):
            x[i] *= 2

    x = np.ones(300_000, "int64")
    with pytest.warns(RuntimeWarning, match=r"`parallel` hint was dropped: iterations \d+ and \d+ .* of x") as caught:
        hybrid.kernel(smear)(x)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_array_equal(x, 2 * np.arange(1, 300_001))
