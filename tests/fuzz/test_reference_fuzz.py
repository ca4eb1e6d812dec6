"""Random programs that rebind, alias, filter and write vectors and lists along run-time paths, against Python itself.

HYBRID_FUZZ_CASES sets how many are tried, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
"""

import copy
import os
import random

import numpy as np
import pytest

import hybrid
from tests.support.agreement import assert_same, run_ir

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", "14")))
HEADER = """
def longer(u, v):
    if len(u) > len(v):
        return u
    return v + 1
def f(x, y, flags):
    a, b, c, p, s, t = x, y, y * 2, (0, x), [1], 0
"""
# A, B and C are the vectors in some order, and F is a test of data.
STATEMENTS = [
    *("A = B", "A, B = B, A", "A, B, C = B, C, A", "A = B if F else C", "A = x", "A = longer(B, C)"),
    *("A = B[1:]", "A = B[::-1]", "A = B[: t % 4 + 1]", "A = B + 1", "A = B.copy()", "A = B[B % 3 > 0]"),
    *("A = np.concatenate([B, C[:1]])", "A = np.zeros(t % 3 + 2, np.int64)", "A = np.array(s)", "A = p[1]"),
    *("A[:1] += 3", "A[-1:] = t", "A += 1", "A[A % 2 == 0] //= 2", "A[:] = B.sum() % 7", "x[t % 5] += 2"),
    *("t += A.sum()", "t = t * 3 % 101 + len(A)", "t += p[0] + s[-1]", "p = (t, A)", "t += sum(v for v in A)"),
    *("s.append(t)", "s.extend(A[:2])", "if len(s) > 1: t += s.pop()", "s[0] += 1", "A = (B, C)[t % 2]"),
]


def block(r, depth, in_loop):
    lines = []
    for _ in range(r.randint(1, 3) if depth else r.randint(2, 4)):
        if depth < 2 and r.random() < 0.5 - depth / 5:
            head = r.choice(["if F:", "for _ in range(flags[0] + 2):", "for _ in range(3):"])
            lines += [head, *(f"    {line}" for line in block(r, depth + 1, in_loop or head != "if F:"))]
            if head == "if F:" and r.random() < 0.5:
                lines += ["else:", *(f"    {line}" for line in block(r, depth + 1, in_loop))]
        elif in_loop and r.random() < 0.1:
            lines.append(f"if F: {r.choice(['break', 'continue'])}")
        else:
            lines.append(r.choice(STATEMENTS).translate(str.maketrans("ABC", "".join(r.sample("abc", 3)))))
    return [line.replace("F", f"(flags[{r.randrange(4)}] + t) % 2") for line in lines]


def program(seed):
    lines = [*block(random.Random(seed), 0, False), "return a * 1, b.sum(), len(c), c[:1].sum(), t, np.array(s)"]
    return HEADER + "".join(f"    {line}\n" for line in lines)


def agrees(seed, compiled):
    """False if it is refused, which a write to a tensor that may have been copied is."""
    text, rng = program(seed), np.random.default_rng(seed)
    exec(text, names := {"np": np})
    kernel = hybrid.kernel(text)
    for _ in range(3):
        theirs = [rng.integers(0, 9, 5), rng.integers(0, 9, 5), rng.integers(-2, 3, 4)]
        ours = copy.deepcopy(theirs)
        try:
            found = kernel(*ours) if compiled else run_ir(kernel, *ours)
        except hybrid.CompileError as error:
            assert any(words in str(error) for words in ("writes a tensor", "cannot be written", "over ")), text
            return False
        assert_same((found, ours), (names["f"](*theirs), theirs))
    return True


@pytest.mark.parametrize("seeds", [SEEDS[start : start + 30] for start in range(0, len(SEEDS), 30)], ids=str)
def test_references(seeds):
    accepted = [agrees(seed, compiled=seed % 15 == 0) for seed in seeds]
    assert sum(accepted) >= len(seeds) // 2
