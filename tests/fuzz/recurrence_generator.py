"""Random nests whose iterations wait for one another. Many are one change away from being safe to run in blocks.

They compute in integers, which wrap, so that any two legal orders agree to the bit.
"""

import random
import textwrap

import numpy as np

HEAD = """def fuzzed(a, b):
    n, m = b.shape
    x = output_tensor((n, m), a.dtype)
    l = output_tensor((n, n), a.dtype)
    d = output_tensor((n,), a.dtype)
"""
# `{p|q|r}` is usually p.
ELIMINATIONS = {
    "substitution": """
for j in range({m|1, m}):
    for i in range({n|2, n - 1}):
        s = {b[i, j]|x[i - 1, j]|0 * b[i, j]}
        for k in range({i|i + 1|i - 1|1, i|max(i - 9, 0), i|i - 1, -1, -1}):
            s -= a[i, k] * {x[k, j]|x[k, j - 1]|x[k, 0]|x[i - k, j]}
        x[i, j] = s * 3 + {a[i, i]|x[i - 1, j]|x[n - 1, j]}""",
    "substitution by rows": """
for i in range(n):
    for j in range(m):
        x[i, j] = b[i, j]
    for k in range({i|i - 1|i // 2}):
        for j in range({m|min(i, m)}):
            x[i, j] {-=|+=|^=} a[i, k] * x[k, j]
    for j in range(m):
        x[i, j] {^=|+=|*=} a[i, i]""",
    "substitution along rows": """
for r in range(m):
    for i in range(n):
        for k in range({i|i - 2}):
            a[r, i] -= a[{r|r - 1}, k] * b[i, {0|k % m}]
        a[r, i] ^= {5|a[r, 0]}""",
    "back substitution": """
for i in range(n - 1, -1, -1):
    for j in range(m):
        s = b[i, j]
        for k in range({i + 1, n|i, n|n - 1, i, -1}):
            s -= a[i, k] * x[k, j]
        x[i, j] = s ^ {a[i, i]|x[0, j]}""",
    "substitution by columns": """
for k in range({n|n - 1|1, n}):
    for j in range(m):
        b[k, j] ^= a[k, k]
    for i in range({k + 1, n|k + 2, n|k, n|k}):
        for j in range(m):
            b[i, j] -= a[i, k] * b[k, j]""",
    "one transposed system": """
for i in range(n):
    s = b[i, 0]
    for k in range({i|i + 1}):
        s -= a[k, i] * d[k]
    d[i] = s ^ a[i, i]""",
    "cholesky": """
for i in range(n):
    for j in range({i + 1|i|n}):
        s = a[i, j]
        for k in range({j|j + 1|i}):
            s -= l[i, k] * {l[j, k]|l[k, j]}
        l[i, j] = s ^ 1 if i == {j|j + 1} else s ^ l[j, j]""",
    "ldl": """
for j in range(n):
    s = a[j, j]
    for k in range(j):
        s -= l[j, k] * l[j, k] * d[k]
    d[j] = s
    for i in range({j + 1, n|j, n|j + 3, n}):
        t = a[i, j]
        for k in range(j):
            t -= l[i, k] * l[j, k] * d[{k|i}]
        l[i, j] = t ^ {d[j]|s|d[i]}""",
    "lu": """
for k in range({n|n - 1}):
    for i in range({k + 1, n|k, n}):
        f = a[i, k] ^ a[k, k]
        {a[i, k] = f|pass|d[i] -= f * d[k]|d[0] += f}
        for j in range({k + 1, n|k, n|k + 1, i + 1|n}):
            a[i, j] -= {f|a[i, k]} * {a[k, j]|a[j, k]}""",
    "lu in slices": """
for k in range(n):
    for i in range({k + 1, n|k, n}):
        a[i, k] ^= a[k, k]
        {a[i, k + 1:] -= a[i, k] * a[k, k + 1:]|a[i, k:] -= a[k, :n - k]|a[i, k:] -= a[i, :n - k] * a[k:, i]}""",
    "substitution in slices": """
for i in range(n):
    for k in range({i|i + 1}):
        b[i] -= a[i, k] * {b[k]|b[k, ::-1]|b[k] * b[i, ::-1]}
    b[i] ^= a[i, i]""",
    "doolittle": """
for i in range(n):
    for j in range({i|i + 1}):
        for k in range(j):
            a[i, j] -= a[i, k] * a[k, j]
        a[i, j] ^= a[j, j]
    for j in range(i, n):
        for k in range({i|j}):
            a[i, j] -= a[i, k] * a[k, j]""",
}
CHAINS = {
    "filter": """
for i in range({n|1, n}):
    s = {b[i, 0]|x[i - 1, 0]}
    for t in range({1, m|2, m - 1|m - 1, 0, -1|min(i, m)}):
        {s = s * 3 + b[i, t]|s += b[i, t]|s = x[i, t - 1] * s - b[i, t]|s ^= x[i - 1, t]}
        {x[i, t]|b[i, t]|b[i, t - 1]} = s * s + {1|d[i]|b[0, t]}
    d[{i|0}] = s""",
    "time outside": """
for t in range(1, m):
    for i in range(n):
        x[i, t] = x[{i|i - 1}, t - 1] * {3|x[i, 0]} + b[i, t] * b[i, t - 1]""",
    "a table for each row": """
for r in range(n):
    t = allocate((m,), a.dtype)
    for i in range({3|r % 3}):
        for j in range(1, m):
            t[j] = min(t[j - 1] + a[r, i], t[{j|0}] - b[{r|i}, j])
    d[r] = t[m - 1]""",
    "recurrent layer": """
for r in range(n):
    for t in range(1, 3):
        for j in range({m // 3|1, m // 3}):
            s = b[r, j]
            for k in range(min(n, m // 3)):
                s += x[{r|r - 1}, k + {(t - 1) * (m // 3)|t * (m // 3)}] * b[k, j]
            x[r, j + t * (m // 3)] = max(s, 0)""",
    "recurrent layer with a state": """
for r in range(n):
    h, g = allocate((n,), a.dtype), allocate((n,), a.dtype)
    for t in range(3):
        for j in range(n):
            g[j] = a[r, j] + {t|g[j]}
            for k in range(n):
                g[j] += {h[k]|g[k]} * a[k, j]
        for j in range(n):
            h[j] = max(g[j], 0)
    d[r] = h[1]""",
    "table": """
for i in range({1, n|2, n - 1}):
    {pass|x[i, 0] = a[i, 0]|x[i, 0] = x[i - 1, m - 1]}
    for j in range({1, m - 2|2, m - 2|m - 3, 0, -1}):
        x[i, j] = b[i, j] + min(x[i - 1, {j|j + 1|j + 2|m - 1 - j}], x[i, {j - 1|j + 1}] * 3, x[i - 1, j - 1])
    {pass|d[i] = x[i, 3]|d[0] ^= d[i] + x[i, 3]}""",
    "table in one row": """
for i in range(n):
    corner = x[0, 0]
    x[0, 0] = i
    for j in range(1, m):
        above = x[0, j]
        x[0, j] = min(above + 1, x[0, j - 1] + 1, corner + b[i, j])
        corner = {above|x[0, j]}""",
    "shortest paths": """
for k in range({n|n - 1}):
    for i in range({n|1, n}):
        for j in range({n|2, n - 3|i}):
            a[i, j] = {min|max}(a[i, j], a[i, {k|k - 1|0}] + {a[k, j]|a[j, k]|a[k, j - 1]})""",
    "orthogonalisation": """
for k in range(n):
    for j in range({k + 1, n|k, n|k}):
        for i in range({n|1, n}):
            l[k, j] += a[i, k] * a[i, j]
        for i in range(n):
            a[i, j] -= a[{i|i - 1}, k] * l[k, j]""",
}


def source(template, draw=None):
    """Without `draw`, the usual choices."""
    text, *parts = template.strip().split("{")
    for part in parts:
        choices, rest = part.split("}")
        usual, *others = choices.split("|")
        text += (draw.choice(others) if draw and draw.random() < 0.25 else usual) + rest
    return f"{HEAD}{textwrap.indent(text, '    ')}\n    return x, l, d\n"


def arguments(n, m, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(-9, 10, shape, np.int32) for shape in [(n, n), (n, m)]]


def random_nest(number):
    draw = random.Random(number)
    templates, widths = draw.choice([(ELIMINATIONS, [2, 7, 9, 12]), (CHAINS, [5, 20, 37, 40])])
    text = source(draw.choice(list(templates.values())), draw)
    return text, arguments(draw.randint(13, 18), draw.choice(widths), number)
