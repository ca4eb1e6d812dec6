import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

from hybrid.runtime.bounded import BoundedCache


def test_the_oldest_item_leaves():
    cache = BoundedCache(2)
    cache["a"], cache["b"] = 1, 2
    assert (cache.setdefault("b", 9), cache.setdefault("c", 3)) == (2, 3)
    assert cache == {"b": 2, "c": 3}


def test_a_copy_is_empty_and_keeps_its_bound():
    cache = BoundedCache(2)
    cache["a"] = 1
    assert [(each, each.most) for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)))] == [({}, 2)] * 2


def test_threads_keep_it_within_its_bound():
    cache = BoundedCache(3)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda start: [cache.setdefault(n, -n) for n in range(start, start + 20_000)], range(4)))
    assert len(cache) <= 3 and all(value == -key for key, value in cache.items())
