"""Ten kernels from simulation, geometry, graphs, finance and statistics, each followed by its peers."""

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.libraries import scipy
from benchmarks.rows import Array, Loops, Row, everywhere, normal, uniform, whole
from hybrid import output_tensor

# The D2Q9 lattice: each direction's steps down and across, and its weight.
DOWN, ACROSS = (0, 0, 1, 0, -1, 1, 1, -1, -1), (0, 1, 0, -1, 0, 1, -1, -1, 1)
WEIGHTS = (4 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 36, 1 / 36, 1 / 36, 1 / 36)


def lattice_boltzmann(f):
    """One step of a fluid on a torus: collide, then stream."""
    _, rows, columns = f.shape
    after = output_tensor(f.shape, f.dtype)
    for i in range(rows):
        for j in range(columns):
            density = u = v = 0.0
            for q in range(9):
                density += f[q, i, j]
                u += ACROSS[q] * f[q, i, j]
                v += DOWN[q] * f[q, i, j]
            u, v = u / density, v / density
            for q in range(9):
                along = ACROSS[q] * u + DOWN[q] * v
                rest = WEIGHTS[q] * density * (1 + 3 * along + 4.5 * along * along - 1.5 * (u * u + v * v))
                after[q, (i + DOWN[q]) % rows, (j + ACROSS[q]) % columns] = f[q, i, j] + 1.2 * (rest - f[q, i, j])
    return after


def _lattice_boltzmann(xp: ModuleType, f: Array) -> Array:
    density, after = f.sum(0), []
    u, v = (sum(step * f[q] for q, step in enumerate(steps) if step) / density for steps in (ACROSS, DOWN))
    for q in range(9):
        along = ACROSS[q] * u + DOWN[q] * v
        rest = WEIGHTS[q] * density * (1 + 3 * along + 4.5 * along * along - 1.5 * (u * u + v * v))
        after.append(xp.roll(f[q] + 1.2 * (rest - f[q]), (DOWN[q], ACROSS[q]), (0, 1)))
    return xp.stack(after)


def cloud_in_cell(position, charge, side):
    """Each particle's charge, shared among the four nodes of a periodic grid that surround it."""
    grid = output_tensor((side, side), charge.dtype)
    for p in range(len(charge)):
        i, j = int(position[p, 0]), int(position[p, 1])
        a, b = position[p, 0] - i, position[p, 1] - j
        grid[i, j] += charge[p] * (1 - a) * (1 - b)
        grid[i, (j + 1) % side] += charge[p] * (1 - a) * b
        grid[(i + 1) % side, j] += charge[p] * a * (1 - b)
        grid[(i + 1) % side, (j + 1) % side] += charge[p] * a * b
    return grid


def _cloud_by_counts(position: Array, charge: Array, side: int) -> Array:
    (a, b), (i, j) = np.modf(position.T)
    cells, grid = (i * side + j).astype("int64"), np.zeros((side, side), charge.dtype)
    for r, s in np.ndindex(2, 2):
        share = charge * (a if r else 1 - a) * (b if s else 1 - b)
        grid += np.roll(np.bincount(cells, share, side * side).reshape(side, side), (r, s), (0, 1))
    return grid


def heat_rods(below, middle, above, right):
    """Many tridiagonal systems, by Thomas's algorithm."""
    batch, n = right.shape
    x = output_tensor(right.shape, right.dtype)
    for b in range(batch):
        ratio = np.zeros(n, right.dtype)
        ratio[0], x[b, 0] = above[b, 0] / middle[b, 0], right[b, 0] / middle[b, 0]
        for i in range(1, n):
            pivot = middle[b, i] - below[b, i] * ratio[i - 1]
            ratio[i] = above[b, i] / pivot
            x[b, i] = (right[b, i] - below[b, i] * x[b, i - 1]) / pivot
        for i in range(n - 2, -1, -1):
            x[b, i] -= ratio[i] * x[b, i + 1]
    return x


def _rods_as_one_band(below: Array, middle: Array, above: Array, right: Array) -> Array:
    band = np.stack([np.roll(above, 1, 1), middle, np.roll(below, -1, 1)])
    band[0, :, 0] = band[2, :, -1] = 0
    return scipy.linalg.solve_banded((1, 1), band.reshape(3, -1), right.ravel(), check_finite=False).reshape(
        right.shape
    )


def _rods(*shape: int) -> list[Any]:
    return [uniform(*shape), uniform(*shape, low=2.5, high=4), uniform(*shape), shape]


def quantum_layer(state, gates):
    """A gate on each qubit of a state vector."""
    psi = state.copy()
    for qubit in range(len(gates)):
        bit = 1 << qubit
        for i in range(len(psi)):
            if i & bit == 0:
                a, b = psi[i], psi[i | bit]
                psi[i] = gates[qubit, 0, 0] * a + gates[qubit, 0, 1] * b
                psi[i | bit] = gates[qubit, 1, 0] * a + gates[qubit, 1, 1] * b
    return psi


def _quantum_layer(xp: ModuleType, psi: Array, gates: Array) -> Array:
    """Three gates at a time make one product, which also brings the next three qubits to the end."""
    for first in range(0, len(gates), 3):
        joint = xp.einsum("ab,cd,ef->acebdf", gates[first + 2], gates[first + 1], gates[first]).reshape(8, 8)
        psi = (joint @ psi.reshape(-1, 8).T).reshape(-1)
    return psi


def _circuit(rng: Generator, qubits: int) -> list[Array]:
    state, gates = (real + 1j * imaginary for real, imaginary in normal(rng, (2, 2**qubits), (2, qubits, 2, 2)))
    return [state, np.linalg.qr(gates).Q]


def inside_polygon(points, corners):
    """By the number of edges that a ray from each point crosses."""
    inside = np.zeros(len(points), np.bool_)
    for p in range(len(points)):
        x, y = points[p]
        for k in range(len(corners)):
            x0, y0 = corners[k - 1]
            x1, y1 = corners[k]
            if (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
                inside[p] = not inside[p]
    return inside


def _inside_polygon(xp: ModuleType, points: Array, corners: Array) -> Array:
    (x, y), (x0, y0), (x1, y1) = points.T[..., None], xp.roll(corners, 1, 0).T, corners.T
    is_left = ((x - x0) * (y1 - y0) - (y - y0) * (x1 - x0)) * (y1 - y0) < 0
    return (((y0 > y) != (y1 > y)) & is_left).sum(1) % 2 == 1


def _polygon(rng: Generator, points: int, corners: int) -> list[Array]:
    """The corners are whole, and no point is within rounding of an edge."""
    turns = np.exp(2j * np.pi * np.arange(corners) / corners) * rng.uniform(60, 100, corners)
    shifted = rng.integers(-100, 100, (points, 2)) + np.array([1 / 128, 0])
    return [np.float32(shifted), np.stack([turns.real, turns.imag], 1, dtype="float32").round()]


def page_rank(starts, sources, degree, rounds=10):
    """The links into each page are listed as in CSR."""
    n = len(degree)
    rank = np.full(n, 1 / n, np.float32)
    for _ in range(rounds):
        share = rank / degree
        for page in range(n):
            total = 0.0
            for e in range(starts[page], starts[page + 1]):
                total += share[sources[e]]
            rank[page] = 0.15 / n + 0.85 * total
    return rank


def _scipy_page_rank(starts: Array, sources: Array, degree: Array) -> Array:
    n = len(degree)
    links = scipy.sparse.csr_array((np.ones(len(sources), degree.dtype), sources, starts), (n, n))
    rank = np.full(n, 1 / n, degree.dtype)
    for _ in range(10):
        rank = 0.15 / n + 0.85 * (links @ (rank / degree))
    return rank


def _graph(rng: Generator, nodes: int, edges: int) -> list[Array]:
    """Undirected, in CSR, with each node's neighbours in order."""
    a, b = rng.integers(0, nodes, (2, edges))
    rows, columns = np.divmod(np.unique(np.concatenate([a * nodes + b, b * nodes + a])[np.tile(a != b, 2)]), nodes)
    return [np.int32(np.searchsorted(rows, range(nodes + 1))), np.int32(columns)]


def _web(rng: Generator, nodes: int, edges: int) -> list[Array]:
    starts, sources = _graph(rng, nodes, edges)
    return [starts, sources, np.float32(np.diff(starts).clip(1))]


def triangles(starts, neighbours):
    """How many triangles each node is in, by merging sorted lists of neighbours."""
    counts = output_tensor((len(starts) - 1,), np.int32)
    for u in range(len(counts)):
        shared = 0
        for e in range(starts[u], starts[u + 1]):
            v = neighbours[e]
            i, j = starts[u], starts[v]
            while i < starts[u + 1] and j < starts[v + 1]:
                if neighbours[i] < neighbours[j]:
                    i += 1
                elif neighbours[i] > neighbours[j]:
                    j += 1
                else:
                    shared, i, j = shared + 1, i + 1, j + 1
        counts[u] = shared // 2
    return counts


def _scipy_triangles(starts: Array, neighbours: Array) -> Array:
    links = scipy.sparse.csr_array((np.ones_like(neighbours), neighbours, starts), (len(starts) - 1,) * 2)
    return np.int32(((links @ links) * links).sum(1) // 2)


def american_put(strike, volatility, steps):
    """The price of each option on a stock at 1, by a binomial tree over a year at a rate of 5%."""
    price = output_tensor(strike.shape, strike.dtype)
    for n in range(len(strike)):
        up, growth = math.exp(volatility[n] / math.sqrt(steps)), math.exp(0.05 / steps)
        chance = (growth - 1 / up) / (up - 1 / up)
        spot, value = np.empty(steps + 1), np.empty(steps + 1)
        for j in range(steps + 1):
            spot[j] = up ** (2 * j - steps)
            value[j] = max(strike[n] - spot[j], 0.0)
        for t in range(steps, 0, -1):
            for j in range(t):
                spot[j] *= up
                value[j] = max((chance * value[j + 1] + (1 - chance) * value[j]) / growth, strike[n] - spot[j])
        price[n] = value[0]
    return price


def _numpy_american_put(strike: Array, volatility: Array, steps: int) -> Array:
    up, growth = np.exp(volatility / math.sqrt(steps)), math.exp(0.05 / steps)
    chance, gain = (growth - 1 / up) / (up - 1 / up), strike - up ** np.arange(-steps, steps + 1)[:, None]
    value = gain[::2].clip(0)
    for t in range(1, steps + 1):
        value = np.maximum(chance / growth * value[1:] + (1 - chance) / growth * value[:-1], gain[t:-t:2])
    return value[0]


def _options(rng: Generator, count: int, steps: int) -> list[Any]:
    return [rng.uniform(0.8, 1.2, count), rng.uniform(0.1, 0.5, count), steps]


def kendall_tau(x):
    """The rank correlation of each pair of variables."""
    variables, n = x.shape
    tau = output_tensor((variables, variables), x.dtype)
    for a in range(variables):
        for b in range(a + 1):
            agreement = 0.0
            for i in range(n):
                for j in range(i):
                    agreement += np.sign(x[a, i] - x[a, j]) * np.sign(x[b, i] - x[b, j])
            tau[a, b] = tau[b, a] = agreement / (n * (n - 1) / 2)
    return tau


def _kendall_tau(xp: ModuleType, x: Array) -> Array:
    signs = xp.sign(x[:, :, None] - x[:, None]).reshape(len(x), -1)
    return signs @ signs.T / (x.shape[1] * (x.shape[1] - 1))


def factorise_ratings(users, items, ratings, tastes, traits):
    """A recommender's epoch of stochastic gradient descent."""
    p, q = tastes.copy(), traits.copy()
    for n in range(len(ratings)):
        u, i, error = users[n], items[n], ratings[n]
        for k in range(p.shape[1]):
            error -= p[u, k] * q[i, k]
        for k in range(p.shape[1]):
            taste, trait = p[u, k], q[i, k]
            p[u, k] += 0.01 * (error * trait - 0.02 * taste)
            q[i, k] += 0.01 * (error * taste - 0.02 * trait)
    return p, q


def _factorise_by_rows(users: Array, items: Array, ratings: Array, p: Array, q: Array) -> tuple[Array, Array]:
    p, q = p.copy(), q.copy()
    for u, i, rating in zip(users, items, ratings, strict=True):
        error = rating - p[u] @ q[i]
        p[u], q[i] = 0.9998 * p[u] + 0.01 * error * q[i], 0.9998 * q[i] + 0.01 * error * p[u]
    return p, q


def _ratings(users: int, items: int, count: int, rank: int) -> list[Any]:
    factors = [uniform(n, rank, low=-0.2, high=0.2) for n in (users, items)]
    return [whole("int32", 0, users, count), whole("int32", 0, items, count), (count,), *factors]


_SAME, _SERIAL = [Loops(single=True)], [Loops("", single=True)]
_ROWS = [
    Row(
        lattice_boltzmann, [uniform(9, 400, 600, low=0.5)], [uniform(9, 3, 5, low=0.5)],
        **everywhere(_lattice_boltzmann), numba=[Loops(zeros=False, single=True)],
        gpu=[uniform(9, 2400, 3000, low=0.5)],
    ),
    Row(
        cloud_in_cell, [uniform(1_000_000, 2, high=256), uniform(1_000_000), 256],
        [uniform(19, 2, high=4), uniform(19), 4], numpy=[_cloud_by_counts], numba=_SERIAL,
        gpu=[uniform(16_000_000, 2, high=1024), uniform(16_000_000), 1024],
    ),
    Row(
        heat_rods, _rods(2000, 500), _rods(3, 7), numpy=[_rods_as_one_band], numba=[Loops(zeros=False)],
        gpu=_rods(40_000, 500),
    ),
    Row(
        quantum_layer, [18], [3], make=_circuit, dtype="complex64", **everywhere(_quantum_layer, compiled=[]),
        numba=[Loops("i")], gpu=[24],
    ),
    Row(
        inside_polygon, (50_000, 200), (19, 7), make=_polygon, dtype="bool", **everywhere(_inside_polygon), numba=_SAME,
        gpu=(1_000_000, 200),
    ),
    Row(
        page_rank, (100_000, 500_000), (7, 12), make=_web, numpy=[_scipy_page_rank], numba=[Loops("page", single=True)],
        gpu=(200_000, 1_000_000),
    ),
    Row(
        triangles, (5000, 60_000), (7, 15), make=_graph, dtype="int32", numpy=[_scipy_triangles], numba=_SAME,
        gpu=(50_000, 600_000),
    ),
    Row(
        american_put, (500, 300), (3, 6), make=_options, dtype="float64", numpy=[_numpy_american_put], numba=[Loops()],
        gpu=(20_000, 300),
    ),
    Row(kendall_tau, [(24, 300)], [(3, 7)], **everywhere(_kendall_tau), numba=_SAME, gpu=[(256, 500)]),
    Row(
        factorise_ratings, _ratings(6000, 4000, 200_000, 48), _ratings(4, 3, 9, 5), reference=_factorise_by_rows,
        numba=_SERIAL, gpu=_ratings(6000, 4000, 200_000, 48),
    ),
]  # fmt: skip
SCIENCES = {row.kernel.__name__: row for row in _ROWS}
