"""The rewrites of loops that depend on data, and programs that suit them."""

from hybrid.transforms.rewrites import Rectify
from hybrid.transforms.rewrites.bounds_versioning import VersionOnBounds
from hybrid.transforms.rewrites.early_exit import ExitEarly, MaskExits
from hybrid.transforms.rewrites.if_conversion import ConvertIfs
from tests.fuzz.schedule_proposers import Proposer, plain
from tests.support import schedule_programs as programs

choices = programs.variations(
    """
for i in range(1, n):
    for j in range(1, {m|m + 1}):
        s = a[i, 0]
        if {|j < m and }a[i, 1] > b[{i|0}, j - 1]:
            {x[i, j - 1]|d[i]|s} = x[i - 1, {j - 1|j}] + {1|7 // a[i, 2]|b[i, a[i, 0] % m]}
            s = {s * 2|x[i, j - 1]|x[i, 0]}
        elif {s > 0|x[i, j - 1] > 0}:
            u = s - b[i, j - 1]
            x[i, j - 1] {=|+=} u * u
            {pass|x[i, 0] = 3|x[i, j - 1] += x[i, 0]|s = u}
        else:
            {x[i, j - 1] = s|pass}
        l[i, 0] ^= s""",
    """
for i in range(n):
    for j in range(m):
        x[i, j] = b[i, {j|j - 1}] if {a[i, 0] > 0|a[i, 0] > 0 and i > 0} else {x[i, j] + 1|b[i - 1, j]|d[i]}
        {pass|d[i] += a[i, j] if j < n and b[i, j] > 0 else 0}""",
)
runs = programs.variations(
    """
for i in range(n):
    for k in range({abs(a[i, 0]) % 3|a[i, 0]|-2}, {abs(a[i, 1]) % m|a[i, 1]|m + 1}):
        {|if k % 2: }d[i] += b[i, {k|k + 1|m - 1 - k|2 * k|k * k}] * {3|b[0, k - 1]|a[i, b[i, k] % n]}""",
    """
for i in range(n):
    shift = {abs(int(a[i, 0])) % 3|int(a[i, 0]) % 3 - 1|int(a[i, 0]) * 2**32|int(a[i, 0])}
    for j in range({m - 2|m|2}):
        {x[i, j]|b[i, j]|b[i, j + shift]} += b[i, {j + shift|j * shift|shift - j|j + a[i, 1] % 2}]
        {pass|shift += 1|a[i, 1] += 1}""",
)
masked = programs.variations(
    """
for i in range(n):
    for t in range({6|m}):
        active = {abs(a[i, 0]) < 20|a[i, 0] < 9 - t|a[i, 0] < b[i, t % m]|a[i, 0] + d[i] < 5}
        {pass|a[i, 0] -= 1|active = active or d[i] < 2}
        if active: d[i] = t
        if {active|a[i, 1] > 0|not active}: a[i, 0] = a[i, 0] * 2 + 1
        {pass|x[i, 0] += 1|x[i, 0] = t}""",
    """
for i in range(n):
    for t in range(5):
        active = a[i, 0] % 4 {!=|>} {0|1}
        following = a[i, 0] + b[i, 0] if active else {a[i, 0]|a[i, 1]|a[i, 0] + 1}
        d[i] += {active|not active|1}
        a[i, {0|1}] = following""",
)
breaks = programs.variations(
    """
for i in range(n):
    for j in range({m|a[i, 0] % m}):
        s = b[i, j] + d[i]
        if s > {5|0}:
            d[i] = j
            if {True|a[i, 0] > 0}: {break|continue}
            {pass|x[i, 0] += s}
        {pass|if s < -6: break|if b[i, a[i, 1]] < -6: break}
        for k in range(j, {n|min(n, d[0])}):
            l[i, k] += s
            {pass|if l[i, k] > 3: break}
        {d[i] += 1|u = np.int32(3); d[i] += u|s = np.int32(0); d[i] += s}""",
)

PROPOSERS = {
    MaskExits: Proposer(lambda site: MaskExits(site.name, site.fresh("done")), (breaks,)),
    "Rectify by data": Proposer(lambda site: Rectify(site.name, by_data=True), (breaks,)),
    ExitEarly: Proposer(plain(ExitEarly), (masked,)),
    ConvertIfs: Proposer(plain(ConvertIfs), (choices,)),
    VersionOnBounds: Proposer(lambda site: VersionOnBounds(site.name, site.pick([1, 1, 3])), (runs,)),
}
