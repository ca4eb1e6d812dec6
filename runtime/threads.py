"""The thread pool's Python half: how many threads there are, and starting, replacing and forking them."""

import ctypes
import functools
import inspect
import os
import threading
from collections.abc import Mapping
from types import ModuleType

from hybrid.codegen.cpu.abi import PARAMETERS
from hybrid.codegen.function import Function, Intrinsic
from hybrid.errors import HybridError
from hybrid.runtime import host, native, store
from hybrid.runtime import pool_program as layout

MOST_THREADS = 1024
_FUNCTIONS = (layout.launch, layout.work, layout.drain, layout.sleep, layout.lead, layout.join)
_OPENMP_FUNCTIONS = {
    layout.TEAM_START: "GOMP_parallel",
    layout.TEAM_SIZE: "omp_get_max_threads",
    layout.TEAM_MEMBER: "omp_get_thread_num",
}
_OPENMP_SOFT_PAUSE = 1
_SYSTEM_FUNCTIONS = {
    layout.LOCK: "pthread_mutex_lock",
    layout.UNLOCK: "pthread_mutex_unlock",
    layout.WAIT: "pthread_cond_wait",
    layout.BROADCAST: "pthread_cond_broadcast",
    layout.THIS_THREAD: "pthread_self",
    layout.YIELD: "sched_yield",
    layout.GET_CORE: "sched_getcpu",
    layout.GET_AFFINITY: "sched_getaffinity",
    layout.SET_AFFINITY: "sched_setaffinity",
}
_LIBC = ctypes.CDLL(None)
_LIBC.calloc.restype = ctypes.c_void_p


@functools.cache
def _library() -> native.Library:
    return library_of(layout, {each.__name__: inspect.getsource(each) for each in _FUNCTIONS})


def library_of(module: ModuleType, sources: Mapping[str, str]) -> native.Library:
    """Compiles functions in the dialect of generated code, which may use the module's integers and intrinsics."""
    names = vars(module).items()
    constants = "".join(f"{name} = {int(value)}\n" for name, value in names if isinstance(value, int))
    intrinsics = {name: value for name, value in names if isinstance(value, Intrinsic)}
    functions = [Function(name, constants + source, intrinsics) for name, source in sources.items()]
    code = store.remembered(store.key_of(repr(functions)), lambda: native.object_code(functions, lightly=True))
    return native.Library(code, len(functions))


class Pool:
    """Its size never changes, because a call sizes its scratch memory by it."""

    def __init__(self, threads: int) -> None:
        library = _library()
        self.threads, self.launch = threads, library.addresses[0]
        # Never freed: a worker may still be looking at it while the interpreter shuts down.
        start: int = _LIBC.calloc(1, layout.UNCLAIMED + layout.LINE * (threads + 1))
        self.address = start + -start % layout.LINE
        self._set(layout.THREADS, threads)
        for number, offset in enumerate((layout.DRAIN, layout.SLEEP, layout.LEAD, layout.JOIN), 2):
            self._set(offset, library.addresses[number])
        self._link(_LIBC, _SYSTEM_FUNCTIONS)
        if _openmp:
            self.use_team(_openmp)
        self._mutex, self._condition = (ctypes.c_void_p(self.address + at) for at in (layout.MUTEX, layout.CONDITION))
        _LIBC.pthread_mutex_init(self._mutex, None)
        _LIBC.pthread_cond_init(self._condition, None)
        for worker in range(1, threads):
            try:
                threading.Thread(None, _work, f"hybrid-{worker}", (library, self.address, worker), daemon=True).start()
            except RuntimeError:
                break  # the system allows no more; the threads that there are take every chunk

    def _set(self, offset: int, value: int) -> None:
        ctypes.c_int64.from_address(self.address + offset).value = value

    def _link(self, library: ctypes.CDLL, names: Mapping[int, str]) -> None:
        for offset, name in names.items():
            self._set(offset, ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0)

    def use_team(self, openmp: ctypes.CDLL) -> None:
        """For the main thread alone, since OpenMP starts a whole team for each thread that asks."""
        self._link(openmp, _OPENMP_FUNCTIONS)
        self._set(layout.TEAM_OWNER, threading.main_thread().ident or 0)

    def stop(self) -> None:
        """The workers leave. A call that is still using the pool finishes on its own thread."""
        _LIBC.pthread_mutex_lock(self._mutex)
        self._set(layout.STOPPED, 1)
        _LIBC.pthread_mutex_unlock(self._mutex)
        _LIBC.pthread_cond_broadcast(self._condition)


def _work(library: native.Library, pool: int, worker: int) -> None:
    """ctypes releases the GIL for the length of the call."""
    ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(PARAMETERS))(library.addresses[1])(pool, worker, 0, 0, 0)


_pool: Pool | None = None
_chosen: int | None = None
_openmp: ctypes.CDLL | None = None
_was_forked = False
LATEST_POOL = ctypes.c_int64()  # its address, for native code that runs kernels without asking Python


def _forget_pool() -> None:
    global _pool
    _pool = None


def _in_child() -> None:
    """It has none of the workers, and starts its own."""
    global _openmp, _was_forked
    _openmp, _was_forked = None, True
    _forget_pool()


os.register_at_fork(after_in_child=_in_child)


def pool() -> Pool:
    global _pool
    if (current := _pool) is None:
        with native.COMPILER_LOCK:
            current = _pool = _pool or Pool(get_num_threads())
            LATEST_POOL.value = current.address
    return current


def share_threads_with(path: str) -> None:
    """Kernels will run on the threads of the OpenMP runtime that this shared library uses, if it has one.

    Never in a forked child: the runtime would wait for threads that have stayed behind with the parent.
    """
    global _openmp
    openmp = ctypes.CDLL(path)
    needed = (*_OPENMP_FUNCTIONS.values(), "omp_pause_resource_all")
    if _was_forked or host.may_be_forked() or not all(hasattr(openmp, name) for name in needed):
        return
    with native.COMPILER_LOCK:
        _openmp = openmp
        # The library itself would hang in a child, on threads that our kernels had started.
        os.register_at_fork(before=functools.partial(openmp.omp_pause_resource_all, _OPENMP_SOFT_PAUSE))
        if _pool:
            _pool.use_team(openmp)


def get_num_threads() -> int:
    """How many threads a kernel may use."""
    if (current := _pool) is not None:
        return current.threads
    if _chosen is not None:
        return _chosen
    setting = os.environ.get("HYBRID_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and 1 <= int(setting) <= MOST_THREADS):
        raise HybridError(f"HYBRID_NUM_THREADS is {setting!r}", remedy=f"Set it to a number from 1 to {MOST_THREADS}.")
    return int(setting) if setting else min(host.allowed_cores(), _share_of_cores())


def _share_of_cores() -> int:
    """Dask, joblib, Ray and torchrun all tell a worker process its share through OpenMP's variable."""
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(setting) if setting.isdecimal() and int(setting) else MOST_THREADS


def set_num_threads(count: int) -> None:
    """Sets how many threads kernels may use, from the next call on. It never changes a result."""
    global _chosen
    if not hasattr(count, "__index__") or not 1 <= count <= MOST_THREADS:
        raise ValueError(f"the number of threads must be an integer from 1 to {MOST_THREADS}, not {count!r}")
    with native.COMPILER_LOCK:
        _chosen = int(count)
        if _pool and _pool.threads != count:
            _pool.stop()
            _forget_pool()
            pool()  # native callers cannot start it
