"""The schedule fuzzer's programs. Each family is a function from a `random.Random` to a `Sample`.

Their values are whole or special, so any two legal orders of evaluation agree to the bit.
"""

import re
from dataclasses import dataclass

import numpy as np

from tests.fuzz import kernel_generator, recurrence_generator
from tests.fuzz.test_contraction_fuzz import contraction
from tests.fuzz.test_fusion_fuzz import SIDE, random_source


@dataclass(frozen=True)
class Sample:
    source: str
    arrays: list
    strict: bool = False


HEAD = """def fuzzed(a, b, p, z):
    n, m = a.shape
    c = output_tensor((n, m), a.dtype)
    d = output_tensor((n,), a.dtype)
    t = allocate((m,), a.dtype)
"""
TAIL = "    return c, d\n"
# Bodies for a loop over i and j. Many are one change away from having no dependence.
INNER = (
    "c[i, j] = a[i, j] + b[j, i]",
    "c[i, j] += a[i, j] * z[()]",
    "c[i, j] = c[i - 1, j] + a[i, j]",
    "c[i, j] = c[i, j - 1] + 1",
    "if i > 0 and j < m - 1: c[i, j] = c[i - 1, j + 1] + a[i, j]",
    "if j + 1 < m: a[i, j] = a[i, j + 1]",
    "if j > 0: c[i, j] = a[i, j - 1] + a[i, j]",
    "a[i, j] = b[j, i]",
    "c[i, j] = b[j, i + 1] if i + 1 < n else 0",
    "if j + 1 < m: d[i] += b[j + 1, i]",
    "d[i] += a[i, j] * b[j, 0]",
    "d[i] = max(d[i], a[i, j])",
    "d[i] += d[0] % 3",
    "d[(i + j) % n] += a[i, j]",
    "d[p[i]] += a[i, j]",
    "d[p[i]] = a[i, j]",
    "t[j] += a[i, j]",
    "t[j] = a[i, j] - 1",
    "c[i, j] += t[j] % 5",
    "c[i, j] = t[m - 1 - j]",
    "z[()] += a[i, j]",
    "if i == 1 and j == 1: z[()] = a[i, j]",
    "if i == 0 and j == 1: s = a[i, j]",
    "s += a[i, j]",
    "u = a[i, j] * 3 - b[j, i]; c[i, j] = u * u",
    "u = a[i, j] * 3 - t[j]; d[i] += u; c[i, j] -= u",
    "u = a[i, j] * 3 - t[j]; t[j] = u; c[i, j] = u",
    "s = b[j, i] * 2",
    "c[i, j] = s",
    "if a[i, j] > s: s = a[i, j]",
    "if a[i, j] >= s: s = a[i, j]; w = j",
    "if b[j, i] < s: w = j; s = b[j, i]",
    "if a[i, j] > 2: break",
    "if a[i, j] > 1: continue",
    "for k in range(n): d[k] += a[i, j] * b[j, k]",
    "for k in range(3): c[i, j] += a[min(i + k, n - 1), j]",
    "c[i, j] = a[i, max(j - 1, 0)] + a[i, (j + 1) % m] + (j < m)",
    "while c[i, j] < a[i, j]: c[i, j] += 2",
    "for k in range(j): c[i, j] += a[i, k]",
    "u = b[j, 0]\n            for k in range(n): u += b[j, k]\n            c[i, j] += u",
    "t[j] = t[j] * a[i, 0] + a[i, j]",
)
OUTER = ("s = a[i, 0]", "s = a[i, 0] * 0", "d[i] = s + w", "d[i] = a[i, 0]", "d[i] += t[0]", "c[i, 0] = z[()]")
ROWS = ("n", "n", "n", "1, n", "n - 3", "2")
COLUMNS = (*["m"] * 6, "1, m", "m - 4", "2", "min(i, m)", "i, m", "min(p[i], m)", "max(p[i], 0), m")
COLUMNS += ("0, m, abs(p[0]) + 1", "m - 1, -2, -abs(p[1]) - 1")


def neighbours(draw):
    """Dense in neighbouring loops, and in dependences that only just allow or forbid a step."""
    generator = np.random.default_rng(draw.randrange(2**32))
    lines, rows, columns = ["s = z[()]", "w = -1"], draw.choice(ROWS), draw.choice(COLUMNS)
    for _ in range(draw.randint(1, 2)):
        lines.append(f"for i in {draw.choice(['range', 'range', 'parallel'])}({rows}):")
        for _ in range(draw.randint(1, 2)):
            lines += [f"    {line}" for line in draw.sample(OUTER, draw.choice([0, 0, 1]))]
            lines.append(f"    for j in range({columns}):")
            lines += [f"        {line}" for line in draw.sample(INNER, draw.choice([1, 1, 2, 3]))]
        lines += [f"    {line}" for line in draw.sample(OUTER, draw.choice([0, 0, 1]))]
    lines.append("d[0] += s + w + t[0]")
    n, m = draw.choice([2, 3, 4, 6, 9]), draw.choice([2, 4, 5, 8, 11])
    a, b, z = (np.array(generator.integers(-4, 5, shape), np.int32) for shape in [(n, m), (m, n), ()])
    source = HEAD + "".join(f"    {line}\n" for line in lines) + TAIL
    return Sample(source, [a, b, generator.integers(-1, n, n, np.int32), z])


def kernels(draw):
    strict = draw.random() < 0.5
    case = kernel_generator.draw(draw.randrange(2**32), strict)
    return Sample(case.source, case.arrays(), strict)


def contractions(draw):
    return Sample(*contraction(draw, is_integer=False, sizes=[(3, 4, 7), (4, 5, 8), (2, 3, 4)]))


def dot_products(draw):
    return Sample(*contraction(draw, is_integer=True, sizes=[(2, 3), (3, 4), (4, 6, 7)]))


def stages(draw):
    arrays = np.random.default_rng(draw.randrange(2**32)).integers(-4, 5, (2, SIDE, SIDE), dtype="int32")
    return Sample(random_source(draw.randrange(2**32)), list(arrays))


_CHOICE = re.compile(r"{([^|]*)[^}]*}")


def variations(*templates):
    """The family of these templates, which are written as those of `recurrence_generator`: `{p|q|r}` is usually p.

    They have the inputs `a[n, n]` and `b[n, m]`, and the outputs `x[n, m]`, `l[n, n]` and `d[n]`.
    """

    def family(draw):
        arrays = recurrence_generator.arguments(draw.choice([5, 6, 8]), draw.choice([4, 6, 7]), draw.randrange(2**32))
        # Some choices are settled first, so that a long template is often just one change from the usual.
        settled = draw.choice([0, 0.5, 0.7])
        template = _CHOICE.sub(lambda choice: choice[draw.random() < settled], draw.choice(templates))
        return Sample(recurrence_generator.source(template, draw), arrays)

    return family


recurrences = variations(*recurrence_generator.ELIMINATIONS.values(), *recurrence_generator.CHAINS.values())

# In the templates below, the usual choices suit some rewrite, and most of the others just fail one of its checks.
tiles = variations(
    """
for i in range({n|1, n|a[0, 0] % n|n - 9|2}):
    t = allocate((2, 3), a.dtype)
    for j in range(2):
        for k in range({3|3|1, 3}):
            {|if i > 0: |if d[j] == 0: }t[j, k] = {a[i, j + k]|x[i - 1, j]|a[i + 1, k]|d[j] + k|b[i, k] * 3}
    for q in range(m):
        x[i, q] = t[q % 2, {q % 3|2 - q % 3|a[i, 0] % 3}] + t[0, 2] + i
    {d[i] = 1|d[0] += t[0, 1]|a[(i + 1) % n, 1] = t[1, 1]}""",
    """
for i in range(n):
    for j in range({m|1, m|min(i, m)}):
        u = allocate((4,), a.dtype)
        for k in range({4|3}):
            u[k] = a[i, k] + {b[i, j]|x[i, j - 1]}
        x[i, j] = u[j % 3] - u[{0|3}]""",
)
rows = variations(
    """
for i in range({n|1, n|n - 1|n + 1}):
    for j in range({m|1, m|3|a[0, 0] % m}):
        {|if i < n: |if i > 0: }x[i, j] {=|+=} b[{i|i - 1}, j] + {1|x[i, j - 1]|x[i - 1, j]|x[0, j]}
    {pass|x[i, 0] += 1|if a[i, 0] > 4: continue}
    for k in range({m|2}):
        {d[i]|d[0]|d[k % n]|d[a[i, 0] % n]} {+=|+=|*=|=} x[i, k] + {b[i, k]|d[0]|b[0, k]}""",
    """
for i in range({n|1, n|n - 2}):
    s = {d[i]|a[i, 0]|x[i - 1, 0]}
    for j in range({m|min(i, m)|abs(d[i]) % m}):
        s += b[i, j] {*|//} {a[i, 1]|x[i, j]}
    x[i, 1] = s
    {|if a[i, 2] > 0: }s = {a[i, 2]|s + 1}
    for k in range(3):
        s += a[k, i]
    d[i] = s
    a[{i|0}, 1] {=|+=} {1|s}""",
    """
for i in range(n):
    d[i] = a[i, 0] * 2 + 1
for i in range(n):
    s = 60 {//|+} d[i]
    d[i] = s
    for j in range({m|2}):
        x[i, j] = b[{i|i - 1}, j] + s""",
    """
for i in range(n):
    for j in range(m):
        if {i > 0|i + 1 < n}: x[i - 1, j] += b[{i - 1|i}, j]""",
)
# The passes drop the zeros that `t` starts with, so the cells that these do not use are never written.
partly_written = variations(
    """
t = allocate((n, m), a.dtype)
for i in range(n - 1):
    for j in range({m|m - 1}):
        t[i, j] = b[i, j]
for i in range({n|n - 1}):
    for j in range(m - 1):
        for k in range({3|n - 1 - i}):
            if i < n - 1: {t[i, j] += a[i, k]|x[i, j] += t[i, j] * a[i, k]|t[i, 0] *= a[i, k]}
for i in range(n - 1):
    for j in range(m - 1):
        x[i, j] += t[i, j]""",
)
overwrites = variations(
    """
for i in range(n):
    d[i] = {a[i, 0]|d[i - 1]}
    for j in range(m):
        x[i, j] = b[i, j] - d[i]
    {|if a[i, 2] > 0: }d[i] = {a[i, 1]|d[i] * 3 + 1}
    for k in range(m):
        d[i] += b[i, k]""",
    """
s = a[0, 0]
for i in range(n):
    d[i] = s
    s = a[i, 1]
    for j in range(m):
        s += b[i, j]
    x[i, 0] = s""",
)
branches = variations(
    """
if {a[0, 0] > 0|a[1, 1] < 3|d[1] == 0|a[b[0, 0], 0] > 0|x[0, 0] == 0}:
    for i in range({n|a[0, 1] % n}):
        {d[i] += a[i, 1] + 1|a[i, i] = -a[i, i]|d[i] = a[b[i, 0], 0]}
    {x[0, 1] = 5|x[0, 0] = 5}
else:
    for j in range(m):
        x[0, j] += b[1, j]""",
    """
for r in range(n):
    if {d[r]|b[r, 0]} == 0:
        for i in range(m):
            d[r] += b[r, i]
    {pass|else: x[r, 0] = 1}""",
    """
for i in range(n):
    if {i > 0|i + 1 < n|b[i, 0] > 0|i % 2}:
        for j in range(m):
            if {j > 0|j + 1 < m|i > j}:
                x[i, j] = b[{i - 1|i + 1|i}, {j - 1|j + 1}] + {1|x[i - 1, j]}
            else:
                x[i, j] = b[{i|i - 1}, {j|0}]
    else:
        d[i] = a[{i|i - 1}, 0]
        {pass|continue|break}
    l[i, 0] = d[i] + 1""",
    """
for i in range(n):
    for j in range({m|2}):
        if {i > 0|i > j + 1|i > 0 and j > 0}: x[i, j] = b[{i - 1|i}, j]
        if {i > 2|i > 0|i < j|b[i, j] > 0}: d[i] += b[{i - 1|i}, j]""",
)
sequences = variations(
    """
for r in range({2|1}):
    for i in range({n|1, n|n - 1}):
        d[i] += a[i, {0|i}]
    {l[0, 0] = d[1]|l[0, 0] = 3|a[1, 0] = 7|x[1, 1] = d[2]|b[1, 1] = d[2]}
    {pass|if d[0] < 5: break|if b[0, 0] < 5: continue}
    {pass|l[1, 1] = l[0, 0]|b[2, 1] = l[0, 0]|x[2, 1] = 4}
    for j in range({n|1, n - 1|2, n|a[0, 0] % n}):
        x[j, 1] += {b[j, 1]|d[j]|d[j - 1]|l[0, 0]}
    for k in range({n|1, n|n - 2}):
        l[k, 2] += {a[k, 1]|x[k, 1]}""",
    """
for r in range(n):
    for i in range(m):
        x[r, i] += b[r, i]
    if a[r, 0] > 0: {continue|break|d[r] = x[r, 0]}
    for j in range(n):
        l[r, j] += a[r, j]""",
)
temporaries = variations(
    """
t = allocate((n, m), a.dtype)
for i in range({n|n|1, n}):
    for j in range({m|m|m - 1}):
        t[i, j] {=|=|+=} b[i, j] * 3 + {1|t[i - 1, j]|t[i, j - 1]|a[b[i, j] // 2, 0]|d[i]}
{pass|b[1, 1] = 5|t[1, 1] = 5|d[1] = t[2, 2]}
for p in range({n|n - 1}):
    for q in range({m|1, m}):
        x[p, q] = t[p, q] + {t[p, 0]|t[p - 1, q]|t[p, m - 1 - q]|t[0, q]}
        {pass|b[p - 1, q] = 2|b[(p + 1) % n, q] = 2}
{pass|d[0] = t[n - 1, 1]}""",
    """
t = allocate((n, m), a.dtype)
for i in range({n|1, n}):
    for j in range(m):
        t[i, j] = b[i, j] + {1|t[i - 1, j]}
    for k in range(m):
        x[i, k] = t[i, m - 1 - k] + t[{i|i // 2|0}, {k|0}]
{pass|d[0] = t[n - 1, 1]}""",
    """
t = allocate((n,), a.dtype)
for i in range(n):
    t[i] = {a[i + 1, 0]|a[i, 0]|60 // a[i, 0]|a[0, b[i, 0]]}
for p in range({n - 1|2}):
    d[p] = t[p] * t[{p|0}]""",
)
halves = variations(
    """
h, g = b.astype('float16'), a.astype({'float16'|'float32'})
h[1, {0|m - 1}] = {2|np.inf}
y = allocate((n, m), 'float32')
for i in range(n):
    for k in range({m|1, m|m - 1|a[0, 0] % m|min(i, m) - 2}):
        y[i, {0|0|k}] {+=|+=|*=} float32(h[i, k]) {*|*|+} float32({h[1, k]|g[i, 0]|h[1, 0]})
for i in range(n):
    for j in range(m):
        x[i, j] = -77 if np.isnan(y[i, j]) else min(max(y[i, j], -9999), 9999)""",
)
dots = variations(
    """
h, g = b.astype({'float16'|'float32'}), a.astype({'float16'|'float16'|'int8'})
h[1, {0|m - 1}] = {2|np.inf}
for i in range(n):
    s = np.float32({0|3})
    for k in range({m|1, m|min(i, m)}):
        {|if k <= i: |if i > 1: |if k + 1 < m and i != k: }s {+=|+=|-=} g[i, k] * h[1, {k|k|(k + i) % m}]
    d[i] = -77 if np.isnan(s) else min(max(s, -9999), 9999)""",
    """
h, g = (b * 9).astype({'int8'|'uint8'}), (a * 11).astype({'int8'|'int8'|'int16'})
for i in range(n):
    s = np.{int8|int16|int32|int64}(0)
    for k in range({m|m - 1}):
        {|if k <= i: |if k > 0: }s {+=|-=} {g[i, k]|np.int16(g[i, k])|np.int32(g[i, k])} * h[1, k]
    d[i] = s % 101""",
)
widened = variations(
    """
h, y = b.astype('float16'), allocate((n, m), 'float32')
for i in range(n):
    for j in range(m):
        y[i, j] = {h[i, j]|h[i, j]|h[j % 2, j] if j < i else 0|h[i, j] if j < i else 4097|a[i, j] * 4097}
{|||y[0, 1] += 4096|y[1, 0] = 4097}
for i in range(n):
    for j in range(m):
        x[i, j] = y[n - 1 - i, j] + y[0, m - 1 - j]""",
)
vectors = variations(
    """
for i in range({n|1, n}):
    for j in range({4|m|1, 4|2}):
        {|if j < i: |if j > 0: }{x[i, j]|b[i, j]|x[i, 3 - j]} = b[i, {j|j|0}] {+|+|-} {a[i, j]|x[i, j]|a[j, i]}""",
    """
for i in range(n):
    for j in range({3|4}):
        a[i, j + {1|0}] = a[{i|0}, j] + {b[i, j]|a[i, j + 1]}""",
    """
for i in range(n):
    for k in range({4|m}):
        {d[i]|d[k]|a[i, 1]} {+=|*=} a[i, k] * b[{i|0}, k]""",
)
ragged = variations(
    """
for i in range({2|3|n // 3}):
    for j in range({min(3, n - 3 * i)|3|min(3, n - 2 * i)|min(3, n - 3 * i, m - 3 * i)|1, 3|min(2, i)}):
        d[(3 * i + j) % n] = d[0] * 3 + a[j, i]
        for k in range({min(2, n - 3 * i)|min(2, j)|min(2, a[i, 0])}):
            l[i, k] += j + 1""",
)
lengths = variations(
    """
for i in range({n|a[1, 1]}):
    for j in range({a[0, 0]|a[i, 0]|2, a[0, 1]|-1, a[0, 0]|d[0]}):
        {|if b[i, 0] > 0: }x[i, {j|j + 1}] += b[i, {j|j - 1|0}]
    {pass|d[0] += 1|a[0, 0] = 2}""",
    """
for i in range(n):
    for j in range(abs(a[0, 0]) {+ 3|- 3}):
        {if b[0, 0] > 5: ||if j < 3: }d[i] += b[i, j]
    {pass|a[0, 0] = 3|a[0, 0] //= 2}""",
    """
for i in range(n):
    for j in range(a[0, 0]):
        d[i] += b[i, j]
    a[0, 0] = {i % 3|2}""",
    """
for i in range(a[1, 1] {+ 4|- 2}):
    for j in range({a[0, 0]|a[0, 0] + 4|i - 9|a[0, 0] - i}):
        {|if i > 0 or j > 0: |if i < 2: |if j > 1: }x[i, j] += b[{i|i - 1}, {j|j - 1|0}]""",
    """
for i in range(a[1, 1] {+ 4|- 1}, {-1|0}, -1):
    for j in range(a[0, 0] {+ 3|- 1}, -1, -1):
        x[i, j] += {b[i, j]|x[i - 1, j] // 2|x[i, j - 1] // 2 + j}""",
)
searches = variations(
    """
for i in range(n):
    best, where = {-5|b[i, 0]}, -1
    for j in range({m|1, m|a[i, 0] % m}):
        score = b[i, j] // 3 + {0|where|best // 2}
        if score {>|>=|<|<=} best:
            best = {score|score + 1}
            {where = j|where += j|where = j; x[i, j] = 1}
    d[i] = where * 100 + best""",
)
sums = variations(
    """
for i in range(n):
    for j in range({m|min(i, m)}):
        s = {a[i, 0]|b[0, j]|x[i, 0]}
        for k in range({n|i|j}):
            s += {a[i, k]|b[k, j]|x[k, j]|a[i, a[k, 0]]}
            {pass|d[k] += s|if k > j: break}
        u = b[i, j] * 5 - {a[i, 0]|d[0]}
        {x[i, j] = x[i, j] * 3 + u|d[i] = d[i] * 3 + d[0]|d[0] = u * d[0] + 1}
        x[i, j] += s * u""",
)
in_place = variations(
    """
for i in range(n):
    for j in range(1, m - 1):
        u = b[i, {j + 1|j - 1|j|1|m - 1 - j}] * 3 + {a[i, 0]|x[i, j + 1]|x[i, j - 1]}
        {pass|d[i] += u|w = b[i, j + 1]; x[i, j] = w}
        {|if u > 2: }b[i, {j|j|j + 1|j // 2}] {=|+=} u + {1|b[i, j]|b[i, j + 1]|b[i, j - 1]}
        {pass|x[i, j] = u|x[i, j] = b[i, j + 1]|x[i, j] = b[i, j]}""",
)

EVERY_FAMILY = (
    *[neighbours] * 6,
    *[kernels] * 5,
    *(contractions, dot_products, stages, recurrences, tiles, rows, branches, sequences, temporaries, sums),
    partly_written,
)
