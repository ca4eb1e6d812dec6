"""How to propose the rewrites of passes over a row, and programs for them. Any grouping gives the same bits."""

import numpy as np

from hybrid.ir import nodes as ir
from hybrid.transforms.rewrites import Rectify
from hybrid.transforms.rewrites.if_conversion import Unguard
from hybrid.transforms.rewrites.rematerialisation import Rematerialise
from hybrid.transforms.rewrites.search import LocateEach
from hybrid.transforms.rewrites.softmax import NormaliseInBlocks
from tests.fuzz.scan_generator import SPECIAL, _array, indented
from tests.fuzz.schedule_proposers import Proposer, plain
from tests.support.agreement import function_text
from tests.support.schedule_programs import Sample

BOUNDS = ("n", "n", "n", "i + 1", "1, n")
ROWS = ("np.ones(n, x.dtype)", "np.zeros(n, x.dtype)", "z[i]")
MAKERS = (
    "s[j] = x[i, j] * 2; m = max(m, s[j])",
    "s[j] = 0 ;; for d in range(3): s[j] += v[j, d] * x[i, d] ;; m = max(m, s[j])",
    "t = x[i, at[j]]; s[j] = t + 1; l += t",
    "s[j] = x[i, j] if j < i else v[j, 0]",
)
NOT_MAKERS = {
    "it builds on the old element": "s[j] += x[i, j]",
    "it may skip an element": "if x[i, j] > 1: s[j] = v[j, 0]",
    "it depends on a running value": "m = max(m, x[i, j]); s[j] = m",
    "it reads another element": "s[j] = x[i, j] + s[0]",
    "data choose the element": "s[at[j]] = x[i, j]",
    "its operand changes": "s[j] = x[i, j]; x[i, j] = 1",
}
READERS = (
    "for j in range(B): l += s[j] - m",
    "for j in range(B): s[j] = s[j] - m; l += s[j]",
    "for d in range(3): ;; >for j in range(B): y[i, d] += s[j] * v[j, d]",
    "if l > 0: ;; >for j in range(B): y[i, j] = s[j]",
    "l += s[1]",
    "l += s[at[i]]",
    "for j in range(n): l += s[j]",
    "for j in range(B): l += s[n - 1 - j]",
    "v[0, 0] = 2",
    "m = l",
)
NORMALISERS = (
    "for j in range(B): m = max(m, x[i, j]) ;; for j in range(B): l += E(x[i, j] - m)",
    "for j in range(B): ;; >if x[i, j] > m: m = x[i, j] ;; y[i, 2] = m ;; for j in range(B): l += E((x[i, j] - m) * 2)",
    "for j in range(B): m = np.maximum(m, -x[i, j]) ;; for j in range(B): t = -x[i, j]; l += E(t - m)",
)
NOT_NORMALISERS = {
    "other scores": "for j in range(B): m = max(m, x[i, j]) ;; for j in range(B): l += E(x[0, j] - m)",
    "a minimum": "for j in range(B): m = min(m, x[i, j]) ;; for j in range(B): l += E(x[i, j] - m)",
    "other bounds": "for j in range(2): m = max(m, x[i, j]) ;; for j in range(B): l += E(x[i, j] - m)",
    "a weight": "for j in range(B): m = max(m, x[i, j]) ;; for j in range(B): l += E(x[i, j] - m) * v[j, 0]",
    "a new maximum": "for j in range(B): m = max(m, x[i, j]) ;; m -= 1 ;; for j in range(B): l += E(x[i, j] - m)",
    "a new score": "for j in range(B): m = max(m, x[i, j]) ;; x[i, 1] = 0 ;; for j in range(B): l += E(x[i, j] - m)",
}
CONTESTS = (
    "if x[i, j] > y[0, at[j]]: y[0, at[j]] = x[i, j]; z[0, at[j]] = v[j, 0]",
    "k = at[j] ;; for d in range(3): ;; >if v[j, d] <= y[d, k]: z[d, k] = j; y[d, k] = v[j, d] ;; l += v[j, 0]",
    "if at[j] != 2: ;; >if y[i, at[j]] > x[i, j]: y[i, at[j]] = x[i, j]; z[i, at[j]] = -x[0, j]",
)
NOT_CONTESTS = {
    "it counts its improvements": "if x[i, j] > y[0, at[j]]: y[0, at[j]] = x[i, j]; z[0, at[j]] += 1",
    "it reads the best so far": "if x[i, j] > y[0, at[j]]: y[0, at[j]] = x[i, j]; z[0, at[j]] = j ;; l += y[0, 0]",
    "it stores elsewhere": "if x[i, j] > y[0, at[j]]: y[0, at[j]] = x[i, j]; z[0, j] = 7",
    "it tries twice": "for d in range(2): ;; >if v[j, d] > y[0, at[j]]: y[0, at[j]] = v[j, d]; z[0, at[j]] = d",
    "its score runs on": "l += x[i, j] ;; if l > y[0, at[j]]: y[0, at[j]] = l; z[0, at[j]] = j",
}


def over_rows(draw, row, bounds=None, start=None):
    start = f"s = {start or draw.choice(ROWS)}; "
    start += f"m = np.float32({draw.choice(['-np.inf', '-np.inf', 1])}); l = np.float32(0)"
    row = f"{start} ;; {row} ;; y[i, 3], y[i, 4] = m, l".replace("B", bounds or draw.choice(BOUNDS))
    body = "n = len(v); y = np.ones_like(x); z = np.zeros_like(x) ;; "
    body += f"for i in range(len(x)): ;; {indented(row)} ;; return y, z"
    x = _array(draw, (3, 5), [0, 1, 2, 3], (*SPECIAL, -np.inf, -np.inf))
    x[draw.randrange(3), : draw.choice([0, 0, 2, 5])] = -np.inf
    arrays = [x, _array(draw, (5, 3), [-2, 0, 1, 3], SPECIAL), _array(draw, (5,), range(5), dtype="int64")]
    return Sample(function_text(body.replace("E(", "np.exp2("), "x, v, at"), arrays)


def one_of(draw, legal, illegal):
    return draw.choice(legal if draw.random() < 0.7 else list(illegal.values()))


def passes(draw):
    readers = draw.choices(READERS, k=draw.randint(1, 3))
    making = f"for j in range(B): ;; {indented(one_of(draw, MAKERS, NOT_MAKERS))}"
    return over_rows(draw, " ;; ".join([making, *readers]))


def normalisers(draw):
    return over_rows(draw, one_of(draw, NORMALISERS, NOT_NORMALISERS))


def contests(draw):
    return over_rows(draw, f"for j in range(B): ;; {indented(one_of(draw, CONTESTS, NOT_CONTESTS))}")


def triangles(draw):
    read = draw.choice(["v[j, d]", "v[j, d]", "v[i - j, d]", "v[at[j], d]", "l"])
    body = f"t = np.float32(1) ;; for d in range(3): t += {read} ;; u = t * 2 ;; l += u ;; m = max(m, u)"
    return over_rows(draw, f"for j in range(B): ;; {indented(body)}", "i + 1")


def normalise(site):
    return NormaliseInBlocks(site.name, site.neighbour(earlier=True), site.factor(), site.fresh("blocks"))


PROPOSERS = {
    Rematerialise: Proposer(lambda s: Rematerialise(s.name, s.target(ir.Store)), (passes,)),
    NormaliseInBlocks: Proposer(normalise, (normalisers,)),
    LocateEach: Proposer(plain(LocateEach), (contests,)),
    Unguard: Proposer(plain(Unguard), (triangles,), after=(Rectify,)),
}
