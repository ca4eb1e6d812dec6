"""How to propose the rewrites of stores: to elements that data chooses, and of zeros to a whole temporary."""

from hybrid.transforms.rewrites.buffers import Clear
from hybrid.transforms.rewrites.last_writers import LocateLast
from tests.fuzz.schedule_proposers import Proposer
from tests.support import schedule_programs as programs

stores = programs.variations(
    """
for i in range({n|1, n|a[0, 0] % n}):
    at = {a[i, 0] % n|a[i, 0] // 2|d[i] % n|x[i, 0] % n|b[i].sum() % n}
    {pass|d[at] = i|d[i] += at}
    for j in range({m|m - 1|1, m|i % m}):
        {|if b[i, j] > 0: }x[at, {j|j // 2|b[i, j] % m}] = {b[i, j] + i|x[at, 0]|b[i, a[i, 1] // 2]}
        {pass|if b[i, j] > 5: break}""",
    """
for i in range(n):
    for k in range({a[i, 0] % 4|a[i, 0] % 4 - 3|a[i, 0]}, {a[i, 1] % n|a[i, 1]}):
        {d[k]|d[k // 2]|l[k, i % 2]|l[k, k]} = {a[i, k] * 16 + i|k|d[0]}""",
    """
for i in range(n):
    for k in range({a[i, 0] % 4|1}, {a[i, 1] % n|3}):
        at = {k|a[i, k] // 2}
        {|if a[i, k] > 0: }l[i, k] = b[{at|k}, 2] {+ 1|+ b[at, 2]}
        {pass|at = 1 - at % 2|if k > 3: break|if k == 2: continue}
        b[at, 2] = {0|7|k}""",
)

PROPOSERS = {
    LocateLast: Proposer(lambda site: LocateLast(site.name, site.tensor().name), (stores,)),
    Clear: Proposer(lambda site: Clear(site.name, site.tensor().name, site.fresh("fill")), (programs.neighbours,)),
}
