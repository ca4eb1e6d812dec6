"""Non-maximum suppression: loops with a helper, `continue` and a count, which array operations express badly."""

import timeit

import numpy as np

import hybrid


def overlap(a, b):
    width = max(0.0, min(a[2], b[2]) - max(a[0], b[0]))
    height = max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    shared = width * height
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@hybrid.kernel
def nms(boxes, threshold=0.5):
    """The boxes are sorted by falling score. A result's shape cannot depend on data, so a count comes with it."""
    alive, kept, count = np.ones(len(boxes), bool), np.zeros(len(boxes), np.int64), 0
    for i in range(len(boxes)):
        if not alive[i]:
            continue
        kept[count] = i
        count += 1
        for j in range(i + 1, len(boxes)):
            if overlap(boxes[i], boxes[j]) > threshold:
                alive[j] = False
    return kept, count


def nms_in_numpy(boxes, threshold=0.5):
    areas, left, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), np.arange(len(boxes)), []
    while len(left):
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(boxes[best, 2:], boxes[left, 2:]) - np.maximum(boxes[best, :2], boxes[left, :2])
        shared = sides.clip(0).prod(1)
        left = left[shared / (areas[best] + areas[left] - shared) <= threshold]
    return kept


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 800, (3000, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.integers(40, 200, (3000, 2))]))
    kept, count = nms(boxes)
    ours, theirs = (1e3 * min(timeit.repeat(lambda f=f: f(boxes), number=1, repeat=3)) for f in (nms, nms_in_numpy))
    print(f"{count} of {len(boxes)} boxes are kept: hybrid {ours:.1f} ms, NumPy {theirs:.1f} ms")
    assert kept[:count].tolist() == nms_in_numpy(boxes)
    print("The results agree.")
