"""Programs that hold scans, and some that are one change away. Any grouping of their values gives the same bits."""

import numpy as np

from tests.support.agreement import function_text
from tests.support.schedule_programs import Sample

SPECIAL = (np.nan, np.inf, -np.inf)


def _array(draw, shape, values, rare=(), dtype="float32"):
    array = np.reshape(draw.choices(values, k=np.prod(shape)), shape).astype(dtype)
    for _ in range(draw.choice([0, 1, 3]) if rare else 0):
        array.flat[draw.randrange(array.size)] = draw.choice(rare)
    return array


def indented(lines, depth=1):
    return " ;; ".join(">" * depth + line.strip() for line in lines.split(";;"))


# Each brings `m`, `l` and `y` up to date with a score `s`.
RESCALINGS = (
    "t = max(m, s); c = E(m - t); p = E(s - t); l = l * c + p; y[:] = y * c + p * v[j]; m = t",
    "t = m; m = np.maximum(s, m); l *= E(t - m); y *= E(t - m); l += E(s - m) * s; y -= v[j] * E(s - m)",
    "if s > m: c = E(m - s); l *= c; y *= c; m = s ;; p = E(s - m); l += p; y += p * v[j]",
    "if s <= m: l += E(s - m); y += E(s - m) * v[j] ;; else: l = l * E(m - s) + 1; y[:] = y * E(m - s) + v[j]; m = s",
    "t = s if s > m else m; l = E((s - t) * 2) / 4 + E((m - t) * 2) * l; m = t",
    "c = np.float32(1) ;; if s >= m: c = E(m - s); m = s ;; "
    "for d in range(1, len(y)): y[d] = y[d] * c + E(s - m) * v[at[j], d]",
)
NOT_RESCALINGS = {
    "a sum is not rescaled": "t = max(m, s); l = l + E(s - t); m = t",
    "the scale is upside down": "t = max(m, s); l = l * E(t - m) + E(s - t); m = t",
    "the term has the old maximum": "t = max(m, s); l = l * E(m - t) + E(min(s - m, 1)); m = t",
    "a term has no weight": "t = max(m, s); l = l * E(m - t) + E(s - t) + 1; m = t",
    "the temperatures differ": "t = max(m, s); l = l * E(m - t) + E((s - t) * 2); m = t",
    "the maximum is not kept": "t = max(m, s); l = l * E(m - t) + E(s - t); m = s",
    "the weight is squared": "t = max(m, s); l = l * E(m - t) + E(s - t) * E(s - t); m = t",
    "the sum is used on the way": "t = max(m, s); l = l * E(m - t) + E(s - t); y[j % 3] = l; m = t",
    "one sum feeds another": "t = max(m, s); l = l * E(m - t) + E(s - t); y[:] = y * E(m - t) + E(s - t) * l; m = t",
    "elements are mixed": "t = max(m, s); y[:] = y[::-1] * E(m - t) + E(s - t); m = t",
    "the arms weigh differently": "if s > m: l = l * E(m - s) + 2; m = s ;; else: l += E(s - m)",
    "some elements are left out": "t = max(m, s) ;; for d in range(len(y)): ;; >if at[d] > 2: break ;; "
    ">y[d] = y[d] * E(m - t) + E(s - t) ;; m = t",
    "a tie is in both arms": "if s >= m: l = l * E(m - s) + 1 ;; if s <= m: l += E(s - m) ;; m = max(m, s)",
}
SCORES = (
    "s = x[i, j]",
    "s = x[i, j] if j != 1 else np.float32(-np.inf)",
    "s = x[i, j] ;; for e in range(2): s += x[e, 0] > 1",
    "s = x[i, j] + (x[:2, 0] > 1).sum().astype(x.dtype) if j <= i else np.float32(-np.inf)",
    "s = x[i, at[j]]",
    "kept[i, j] = s = x[i, j] + l0; l0 = 1 - l0",
)
TERMS = (
    "for j in range(n):",
    "for j in range(min(i, n)):",
    "for j in range(max(at[i], 0), n):",
    "for j in range(n): ;; >if j < i: continue",
    "for j in range(n): ;; >if at[j] == 2: continue",
)


def softmax(draw, rescaling=None):
    rescaling = rescaling or draw.choice(RESCALINGS if draw.random() < 0.7 else list(NOT_RESCALINGS.values()))
    first = draw.choice(["-np.inf", "-np.inf", "1", "-1e30"])
    row = f"m = np.float32({first}); l = l0 = np.float32({draw.choice([0, 1])}); y = np.ones(v.shape[1], x.dtype) ;; "
    row += f"{draw.choice(TERMS)} ;; {indented(draw.choice(SCORES))} ;; {indented(rescaling)} ;; "
    row += "out[i, 0], out[i, 1], out[i, 2:] = m, l, y"
    body = "n = len(v); out = np.zeros((len(x), 2 + v.shape[1]), x.dtype); kept = np.zeros_like(x) ;; "
    body += f"for i in range(len(x)): ;; {indented(row)} ;; return out, kept"
    x = _array(draw, (3, 5), [0, 1, 2, 3], (*SPECIAL, -np.inf, -np.inf, -300))
    arrays = [x, _array(draw, (5, 3), [-2, 0, 1, 3], SPECIAL), _array(draw, (5,), range(5), dtype="int64")]
    return Sample(function_text(body.replace("E(", "np.exp2("), "x, v, at"), arrays)


# Each takes `h`, and perhaps `g`, one step on, and leaves something in `y[i]`.
LINKS = (
    "h += x[i]; y[i] = h",
    "y[i] = h; h -= x[i]",
    "h = h * a[i] + x[i]; y[i] = h",
    "y[i] = h * x[i]; h += x[i]; h *= a[i]",
    "h = x[i] - h; y[i] = h",
    "h += a[i] * a[i] * (x[i] - h); y[i] = h",
    "h *= x[i] if i % 4 == 1 else a[i] | 1 if WHOLE else 1 - 2 * a[i] * a[i]; y[i] = h",
    "h = max(h, x[i]); y[i] = h",
    "if x[i] < h: h = x[i] ;; y[i] = h",
    "if a[i] > 0: h += x[i] ;; y[i] = h",
    "if a[i] == 0: h = x[0] ;; h += x[i]; y[i] = h",
    "if at[i] < 3: h += x[at[i]] ;; y[i] = h",
    "h = a[i] * h + x[i] - g; g = x[i]; y[i] = h",
    "h += x[i]; g = max(g, h); y[i] = g - h",
    "h = min(abs(h) + x[i], x[0]); y[i] = h",
    "h += x[i]; total += h",
    "y[i] = y[i - D] + x[i]",
    "y[i] += a[i] * y[i - D]",
    "x[i] = max(x[i], x[i - D])",
    "if a[i]: y[i] = y[i - D] + x[i] ;; else: y[i] = 1",
    "y[0] += x[i]; a[i] = y[0]",
    "if h > 0: h -= x[at[i]] ;; h += a[i]; y[i] = h",
)
NOT_LINKS = (
    "h, g = g + x[i], h; y[i] = h",
    "h = x[int(abs(h) > 1)] + a[i]; y[i] = h",
    "y[i] = h; h += y[0]",
    "y[i] = y[i - 2 * D] + y[i - D] * a[i]",
    "y[i - D] = a[i]; y[i] = y[i - D] + x[i]",
    "y[at[i]] = x[i]; y[i] += y[i - D]",
    "h += x[i]; y[at[i]] = h",
    "h += x[i]; x[i + D] = h % 3",
    "for e in range(at[i]): h += a[e] ;; y[i] = h",
)
STEPS = {"range(2, n - 2)": "1", "range(n - 3, 1, -1)": "-1", "range(2, min(at[0] * 4, n - 2))": "1"}


def scan(draw, link=None, dtype=None, length=None, steps=None):
    link = link or draw.choice(LINKS if draw.random() < 0.75 else NOT_LINKS)
    dtype, steps = (
        dtype or draw.choice(["float32", "float32", "float64", "int32", "int8"]),
        steps or draw.choice(list(STEPS)),
    )
    is_whole, n = "int" in dtype, length or draw.choice([4, 9, 13, 21])
    link = link.replace("D", f"({STEPS[steps]})").replace("WHOLE", str(is_whole))
    body = "n = len(x); y = np.ones_like(x); h = g = total = x[0] ;; "
    body += f"for i in {steps}: ;; {indented(link)} ;; return y, h, total"
    x = _array(draw, (n,), [-2, -1, 0, 1, 2], (100, -128) if is_whole else SPECIAL, dtype)
    a = _array(draw, (n,), [-1, 0, 1, 1, 1], (2, -2) if is_whole else (2, *SPECIAL), dtype)
    arrays = [x, a, _array(draw, (n,), range(4), (n, -1), "int32")]
    return Sample(function_text(body, "x, a, at"), arrays, strict=draw.random() < 0.15)
