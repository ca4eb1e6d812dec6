"""Kernels and Cells under Dask: on a cluster of processes on loopback, and on its threads."""

import gc
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hybrid
from tests.support import framework_kernels as kernels

da = pytest.importorskip("dask.array")
tokenize = pytest.importorskip("dask.base").tokenize
pytest.importorskip("distributed")

# What a notebook does with a cell: it runs in __main__, and its text is nowhere but in this process's linecache.
NOTEBOOK = '''
import linecache

CELL = """
import hybrid, numpy as np
from hybrid import ops, te

WEIGHT = 0.25

def blend(left, middle, right):
    return WEIGHT * (left + right) + middle

@hybrid.kernel
def smooth(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(1, x.shape[0] - 1):
        for j in range(x.shape[1]):
            y[i, j] = blend(x[i - 1, j], x[i, j], x[i + 1, j])
    return y

@hybrid.kernel
def scaled(x, gain=1.0):
    return te.compute(x.shape, lambda i, j: x[i, j] * gain)

class Layer(hybrid.Cell):
    def __init__(self):
        self.bias = hybrid.Parameter(np.arange(6.0))

    def construct(self, x):
        return ops.Tanh()(scaled(x, 2.0) + self.bias)
"""

def run_cell():
    linecache.cache["<cell 1>"] = len(CELL), None, CELL.splitlines(True), "<cell 1>"
    exec(compile(CELL, "<cell 1>", "exec"), globals())
'''

ON_A_CLUSTER = """
import sys

def only_loopback(event, args):
    if event in ("socket.bind", "socket.connect") and isinstance(args[1], tuple) and args[1][0] != "127.0.0.1":
        raise OSError(f"{args[1]} is not loopback")

sys.addaudithook(only_loopback)

def start_profile():
    hybrid.profiling = hybrid.profile()
    hybrid.seen = hybrid.profiling.__enter__()

if __name__ == "__main__":
    import json, os, dask.array as da, distributed

    os.environ.pop("HYBRID_NUM_THREADS", None)
    os.environ.pop("OMP_NUM_THREADS", None)
    run_cell()
    x = np.random.default_rng(0).standard_normal((40, 6))
    blocks, padded = da.from_array(x, (5, 6)), np.pad(x, [(1, 1), (0, 0)])
    # The scheduler serves its health checks over HTTP even without a dashboard.
    options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False})
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options)
    with cluster, distributed.Client(cluster) as client:
        client.run(start_profile)
        smoothed = blocks.map_overlap(smooth, depth={0: 1}, boundary=0).compute()
        client.run(lambda: hybrid.profiling.__exit__(None, None, None))
        found = {
            "overlap": np.allclose(smoothed, blend(padded[:-2], x, padded[2:])),
            "launches": sum(client.run(lambda: len(hybrid.seen.launches)).values()),
            "compiles": max(client.run(lambda: hybrid.seen.compiles).values()),
            "blocks": np.allclose(blocks.map_blocks(scaled, gain=3.0).compute(), 3 * x),
            "threads": list(client.run(hybrid.get_num_threads).values()),
        }
        layered = blocks.map_blocks(Layer(), dtype=x.dtype).compute()
        found["cell"] = type(layered) is np.ndarray and np.allclose(layered, np.tanh(2 * x + np.arange(6)))
        try:
            blocks.map_blocks(hybrid.kernel("def beyond(x):\\n    return x[7, 0]"), dtype=x.dtype).compute()
        except IndexError as error:
            found["fault"] = "return x[7, 0]" in str(error)
    print(json.dumps(found))
"""


def test_a_notebook_on_a_cluster_of_processes(run_python):
    found = json.loads(run_python(NOTEBOOK + ON_A_CLUSTER))
    assert found.pop("compiles") <= 1 and found.pop("launches") == 8
    assert found == {"overlap": True, "blocks": True, "threads": [1, 1], "cell": True, "fault": True}


def test_tokens_are_the_same_in_every_process_and_follow_the_contents(run_python):
    program = f"""{NOTEBOOK}
import cloudpickle, dask.base
run_cell()
layer = Layer()
tokens = lambda: [dask.base.tokenize(each, ensure_deterministic=True) for each in (smooth, scaled, layer)]
before = tokens()
smooth(np.ones((4, 6))), layer(np.ones((4, 6)))
assert tokens() == before
WEIGHT, layer.bias = 0.5, layer.bias + 1
assert [now == then for now, then in zip(tokens(), before)] == [False, True, False]
print(before[:2])
"""
    assert run_python(program, PYTHONHASHSEED="1") == run_python(program, PYTHONHASHSEED="2")


def test_the_dtype_is_inferred_and_threads_share_the_pool():
    x = np.random.default_rng(0).standard_normal((600, 300)).astype("float32")
    for kernel in (kernels.softmax, hybrid.UserDefined(kernels.softmax)):
        lazy = da.from_array(x, (150, 300)).map_blocks(kernel)
        assert lazy.dtype == x.dtype
        assert_allclose(lazy.compute(scheduler="threads", num_workers=4), kernels.softmax(x), rtol=1e-5)


def test_threads_unpickle_at_once_while_the_collector_runs_python():
    """A worker watches the collector, which lets another thread in halfway through parsing."""

    def watch(*_):
        time.sleep(1e-5)

    def unpickle(depth):
        return unpickle(depth - 1) if depth else pickle.loads(data).__name__

    data, threshold = pickle.dumps(kernels.softmax), gc.get_threshold()
    gc.callbacks.append(watch)
    gc.set_threshold(20, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(unpickle, range(24))) == {"softmax"}
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(watch)


def test_a_kernel_that_is_unpickled_for_each_task_is_compiled_once(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "file"))  # so the disk cannot be what remembers
    data = pickle.dumps(kernels.times(7)[0])
    with hybrid.profile() as seen:
        assert [pickle.loads(data)(np.ones(3)).sum() for _ in range(3)] == [147] * 3
        assert seen.compiles == 1
        assert all(pickle.loads(data)(np.ones(size)).sum() == 49 * size for size in range(4, 20))
    assert seen.compiles <= 3
    assert tokenize(pickle.loads(data)) == tokenize(pickle.loads(data)) != tokenize(kernels.times(8)[0])
