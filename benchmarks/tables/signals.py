"""Ten kernels on signals, images, codes and sequences, each followed by its peers."""

from types import ModuleType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from benchmarks.libraries import functional, jnp, lax, scipy
from benchmarks.rows import Array, Function, Loops, Row, everywhere, normal, uniform, whole
from hybrid import exp, output_tensor


def decimate(x, taps, step=4):
    """A FIR filter that keeps every fourth sample."""
    y = output_tensor((x.shape[0], (x.shape[1] - len(taps)) // step + 1), x.dtype)
    for c in range(y.shape[0]):
        for n in range(y.shape[1]):
            total = 0.0
            for k in range(len(taps)):
                total += taps[k] * x[c, n * step + len(taps) - 1 - k]
            y[c, n] = total
    return y


def _decimate_by_slices(x, taps):
    y, turned = output_tensor((x.shape[0], (x.shape[1] - len(taps)) // 4 + 1), x.dtype), taps[::-1].copy()
    for c in range(y.shape[0]):
        for n in range(y.shape[1]):
            total, window = 0.0, x[c, 4 * n : 4 * n + len(taps)]
            for k in range(len(taps)):
                total += turned[k] * window[k]
            y[c, n] = total
    return y


def equaliser(x, sections):
    """A cascade of biquad filters on each channel of a recording. The sections are laid out as SciPy's."""
    y = x.copy()
    for c in range(x.shape[0]):
        for s in range(len(sections)):
            b0, b1, b2, _, a1, a2 = sections[s]
            z1 = z2 = 0.0
            for t in range(x.shape[1]):
                sample = y[c, t]
                y[c, t] = b0 * sample + z1
                z1 = b1 * sample - a1 * y[c, t] + z2
                z2 = b2 * sample - a2 * y[c, t]
    return y


def _equaliser_inputs(rng: Generator, channels: int, samples: int, count: int) -> list[Array]:
    def polynomial() -> list[Array]:
        radius, angle = rng.uniform(0.5, 0.9, count), np.linspace(0.3, 2.5, count)
        return [np.ones(count), -2 * radius * np.cos(angle), radius**2]

    return [*normal(rng, (channels, samples)), np.stack(polynomial() + polynomial(), 1, dtype="float32")]


def periodogram(times, values, frequencies):
    """The power at each angular frequency of a series that was sampled unevenly."""
    power = output_tensor(frequencies.shape, values.dtype)
    for f in range(len(frequencies)):
        real = imaginary = 0.0
        for n in range(len(times)):
            real += values[n] * np.cos(frequencies[f] * times[n])
            imaginary += values[n] * np.sin(frequencies[f] * times[n])
        power[f] = (real**2 + imaginary**2) / len(times)
    return power


def _periodogram(xp: ModuleType, times: Array, values: Array, frequencies: Array) -> Array:
    phase = frequencies[:, None] * times
    return ((xp.cos(phase) * values).sum(1) ** 2 + (xp.sin(phase) * values).sum(1) ** 2) / len(times)


def rolling_z_score(x, window=30):
    """How far each day of each series lies from the mean of the days before it."""
    z = output_tensor((x.shape[0] - window, x.shape[1]), x.dtype)
    for s in range(x.shape[1]):
        for t in range(window, x.shape[0]):
            mean = 0.0
            for k in range(t - window, t):
                mean += x[k, s]
            mean /= window
            spread = 0.0
            for k in range(t - window, t):
                spread += (x[k, s] - mean) ** 2
            z[t - window, s] = (x[t, s] - mean) / np.sqrt(spread / window)
    return z


def _rolling_by_windows(x: Array) -> Array:
    windows = sliding_window_view(x[:-1], 30, 0)
    return (x[30:] - windows.mean(-1)) / windows.std(-1)


def _rolling_by_shifts(xp: ModuleType, x: Array) -> Array:
    days = [x[k : k - 30] for k in range(30)]
    mean = sum(days) / 30
    return (x[30:] - mean) / xp.sqrt(sum((day - mean) ** 2 for day in days) / 30)


def _rolling_by_rows(x):
    z = output_tensor((x.shape[0] - 30, x.shape[1]), x.dtype)
    for t in range(len(z)):
        mean, spread = np.zeros(x.shape[1], x.dtype), np.zeros(x.shape[1], x.dtype)
        for k in range(30):
            for s in range(x.shape[1]):
                mean[s] += x[t + k, s] / 30.0
        for k in range(30):
            for s in range(x.shape[1]):
                spread[s] += (x[t + k, s] - mean[s]) ** 2
        for s in range(x.shape[1]):
            z[t, s] = (x[t + 30, s] - mean[s]) / np.sqrt(spread[s] / 30.0)
    return z


def bilateral(image, radius=3):
    """A blur that keeps edges."""
    y = output_tensor((image.shape[0] - 2 * radius, image.shape[1] - 2 * radius), image.dtype)
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            centre, total, weights = image[i + radius, j + radius], 0.0, 0.0
            for r in range(-radius, radius + 1):
                for s in range(-radius, radius + 1):
                    value = image[i + radius + r, j + radius + s]
                    weight = exp(-(r * r + s * s) / 8 - (value - centre) ** 2 / 0.08)
                    total += weight * value
                    weights += weight
            y[i, j] = total / weights
    return y


def _bilateral(xp: ModuleType, image: Array) -> Array:
    (rows, columns), total, weights = (n - 6 for n in image.shape), 0, 0
    for r in range(7):
        for s in range(7):
            value = image[r : r + rows, s : s + columns]
            weight = xp.exp(-((r - 3) ** 2 + (s - 3) ** 2) / 8 - (value - image[3:-3, 3:-3]) ** 2 / 0.08)
            total, weights = total + weight * value, weights + weight
    return total / weights


def distance_transform(mask):
    """Each pixel's distance in city blocks from the nearest one that is not set, in two sweeps."""
    rows, columns = mask.shape
    d = output_tensor(mask.shape, np.int32)
    for i in range(rows):
        for j in range(columns):
            if mask[i, j]:
                d[i, j] = rows + columns
                if i > 0:
                    d[i, j] = min(d[i, j], d[i - 1, j] + 1)
                if j > 0:
                    d[i, j] = min(d[i, j], d[i, j - 1] + 1)
    for i in range(rows - 1, -1, -1):
        for j in range(columns - 1, -1, -1):
            if i < rows - 1:
                d[i, j] = min(d[i, j], d[i + 1, j] + 1)
            if j < columns - 1:
                d[i, j] = min(d[i, j], d[i, j + 1] + 1)
    return d


def erasure_code(data, matrix, logarithm, power):
    """Reed-Solomon parity shards: a product over GF(256), by its tables."""
    parity = output_tensor((matrix.shape[0], data.shape[1]), np.uint8)
    for p in range(matrix.shape[0]):
        for k in range(matrix.shape[1]):
            for n in range(data.shape[1]):
                if data[k, n] != 0:
                    parity[p, n] ^= power[logarithm[matrix[p, k]] + logarithm[data[k, n]]]
    return parity


def _erasure_inputs(rng: Generator, shards: int, parities: int, length: int) -> list[Array]:
    power, logarithm = [1], np.zeros(256, "int32")
    for _ in range(509):
        power.append(power[-1] << 1 ^ (0x11D if power[-1] & 128 else 0))
    logarithm[power[:255]] = range(255)
    data, matrix = rng.integers(0, 256, (shards, length), "uint8"), rng.integers(1, 256, (parities, shards), "uint8")
    return [data, matrix, logarithm, np.uint8(power)]


def _erasure_by_products(data: Array, matrix: Array, logarithm: Array, power: Array) -> Array:
    products = power[logarithm[matrix][..., None] + logarithm] * (np.arange(256) > 0)
    return np.stack([np.bitwise_xor.reduce(list(map(np.take, tables, data))) for tables in products])


def min_hash(tokens, multipliers, offsets):
    """Each document's signature: the least of its tokens under each of several hash functions."""
    signature = np.full((tokens.shape[0], len(multipliers)), 0xFFFFFFFF, np.uint32)
    for d in range(tokens.shape[0]):
        for t in range(tokens.shape[1]):
            for h in range(len(multipliers)):
                value = np.uint32(tokens[d, t] * multipliers[h] + offsets[h])
                signature[d, h] = min(signature[d, h], np.uint32(value ^ (value >> 15)))
    return signature


def _min_hash(xp: ModuleType, tokens: Array, multipliers: Array, offsets: Array) -> Array:
    value = tokens[..., None] * multipliers + offsets
    return (value ^ (value >> 15)).min(-2)


def local_alignment(reads, gene):
    """Smith and Waterman's score for each read."""
    scores = output_tensor((len(reads),), np.int32)
    for r in range(len(reads)):
        table = np.zeros((reads.shape[1] + 1, len(gene) + 1), np.int32)
        for i in range(reads.shape[1]):
            for j in range(len(gene)):
                paired = table[i, j] + (2 if reads[r, i] == gene[j] else -1)
                table[i + 1, j + 1] = max(0, paired, table[i, j + 1] - 2, table[i + 1, j] - 2)
                scores[r] = max(scores[r], table[i + 1, j + 1])
    return scores


def _alignment_by_rows(reads: Array, gene: Array) -> Array:
    """A running maximum stands for the gaps along a row."""
    row, slope = np.zeros((len(reads), len(gene) + 1), "int32"), 2 * np.arange(len(gene) + 1, dtype="int32")
    best = row.copy()
    for letters in reads.T:
        paired = row[:, :-1] + np.where(letters[:, None] == gene, np.int32(2), np.int32(-1))
        row[:, 1:] = np.maximum(np.maximum(paired, row[:, 1:] - 2), 0)
        row = np.maximum.accumulate(row + slope, 1) - slope
        np.maximum(best, row, out=best)
    return best.max(1)


def viterbi(seen, transition, emission):
    """The likeliest states of a hidden Markov model for each sequence, from logarithms of probabilities."""
    batch, length = seen.shape
    states = len(transition)
    path = output_tensor(seen.shape, np.int32)
    for b in range(batch):
        score, source = np.zeros((length, states), np.float32), np.zeros((length, states), np.int32)
        score[0] = emission[:, seen[b, 0]]
        for t in range(1, length):
            for j in range(states):
                best = -1e30
                for i in range(states):
                    if score[t - 1, i] + transition[i, j] > best:
                        best, source[t, j] = score[t - 1, i] + transition[i, j], i
                score[t, j] = best + emission[j, seen[b, t]]
        path[b, length - 1] = score[length - 1].argmax()
        for t in range(length - 1, 0, -1):
            path[b, t - 1] = source[t, path[b, t]]
    return path


def _numpy_viterbi(seen: Array, transition: Array, emission: Array) -> Array:
    scores = [emission.T[seen[:, 0]]]
    for symbols in seen.T[1:]:
        scores.append((scores[-1][:, :, None] + transition).max(1) + emission.T[symbols])
    path = [scores.pop().argmax(1)]
    while scores:
        path.append((scores.pop() + transition.T[path[-1]]).argmax(1))
    return np.stack(path[::-1], 1, dtype="int32")


def _jax_viterbi(seen: Array, transition: Array, emission: Array) -> Array:
    def forwards(score: Array, emitted: Array) -> tuple[Array, Array]:
        return (score[:, :, None] + transition).max(1) + emitted, score

    def backwards(state: Array, score: Array) -> tuple[Array, Array]:
        return ((score + transition.T[state]).argmax(1),) * 2

    last, scores = lax.scan(forwards, emission.T[seen[:, 0]], emission.T[seen.T[1:]])
    return jnp.vstack([lax.scan(backwards, last.argmax(1), scores, reverse=True)[1], last.argmax(1)]).T


def _model(batch: int, length: int, states: int) -> list[Function]:
    """Whole logarithms keep the sums exact, so that every peer breaks ties alike."""
    return [whole("int32", 0, 20, batch, length), *(whole("float32", -999, 0, states, n) for n in (states, 20))]


def _words(documents: int, length: int, hashes: int) -> list[Function]:
    return [whole("uint32", 0, 2**32, *shape) for shape in [(documents, length), (hashes,), (hashes,)]]


_SAME = [Loops(single=True)]
_ROWS = [
    Row(
        decimate, [(16, 120_000), (63,)], [(2, 21), (5,)],
        numpy=[lambda x, taps: sliding_window_view(x, len(taps), 1)[:, ::4] @ taps[::-1].copy()],
        torch=[lambda x, taps: functional.conv1d(x[:, None], taps.flip(0)[None, None], stride=4)[:, 0].contiguous()],
        compiled=[], numba=[Loops(function=_decimate_by_slices, zeros=False, single=True)], gpu=[(128, 480_000), (63,)],
    ),
    Row(
        equaliser, (8, 96_000, 5), (2, 19, 2), make=_equaliser_inputs,
        numpy=[lambda x, sections: scipy.signal.sosfilt(sections, x)], numba=_SAME, gpu=(256, 96_000, 5),
    ),
    Row(
        periodogram, [uniform(1500, high=10), (1500,), uniform(2000, high=10)], [uniform(19), (19,), uniform(7)],
        **everywhere(_periodogram), numba=_SAME, gpu=[uniform(4000, high=10), (4000,), uniform(50_000, high=10)],
    ),
    Row(
        rolling_z_score, [(2500, 500)], [(33, 3)],
        **everywhere(_rolling_by_shifts, reference=_rolling_by_windows, compiled=[]),
        numba=[Loops(function=_rolling_by_rows, zeros=False, single=True)], gpu=[(5000, 8000)],
    ),
    Row(
        bilateral, [uniform(486, 646)], [uniform(8, 9)], **everywhere(_bilateral), numba=_SAME,
        gpu=[uniform(2166, 3846)],
    ),
    Row(
        distance_transform, [lambda rng: rng.random((1080, 1920)) > 0.002], [lambda rng: rng.random((7, 9)) > 0.1],
        dtype="int32", numpy=[lambda mask: scipy.ndimage.distance_transform_cdt(mask, "taxicab")], numba=[Loops("")],
        gpu=[lambda rng: rng.random((4320, 7680)) > 0.002],
    ),
    Row(
        erasure_code, (10, 4, 250_000), (3, 2, 99), make=_erasure_inputs, dtype="uint8", numpy=[_erasure_by_products],
        numba=_SAME, gpu=(10, 4, 16_000_000),
    ),
    Row(
        min_hash, _words(1000, 300, 128), _words(3, 5, 7), dtype="uint32",
        numpy=[lambda tokens, *hashes: np.stack([_min_hash(np, each, *hashes) for each in tokens])],
        jax=[lambda *inputs: _min_hash(jnp, *inputs)], numba=_SAME, gpu=_words(20_000, 300, 128),
    ),
    Row(
        local_alignment, [whole("uint8", 0, 4, 200, 100), whole("uint8", 0, 4, 500)],
        [whole("uint8", 0, 4, 3, 7), whole("uint8", 0, 4, 11)], dtype="int32", numpy=[_alignment_by_rows], numba=_SAME,
        gpu=[whole("uint8", 0, 4, 20_000, 100), whole("uint8", 0, 4, 500)],
    ),
    Row(
        viterbi, _model(32, 400, 48), _model(2, 6, 3), dtype="int32", numpy=[_numpy_viterbi], jax=[_jax_viterbi],
        numba=_SAME, gpu=_model(1024, 400, 48),
    ),
]  # fmt: skip
SIGNALS = {row.kernel.__name__: row for row in _ROWS}
