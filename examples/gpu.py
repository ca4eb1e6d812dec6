"""Bilinear grid sampling on a GPU, from the same source as on the CPU. NUMBA_ENABLE_CUDASIM=1 simulates a GPU."""

import math
import sys

import numpy as np

import hybrid
from hybrid import Tensor, output_tensor


@hybrid.kernel
def grid_sample(image, places):
    """`places[i, j]` is a row and a column of the image, which is padded with zeros."""
    y = output_tensor((len(image), *places.shape[:2]), image.dtype)
    for c, i, j in np.ndindex(y.shape):
        down, across = places[i, j]
        top, left = math.floor(down), math.floor(across)
        for row in (top, top + 1):
            for col in (left, left + 1):
                if 0 <= row < image.shape[1] and 0 <= col < image.shape[2]:
                    y[c, i, j] += (1 - abs(down - row)) * (1 - abs(across - col)) * image[c, row, col]
    return y


def grid_sample_in_numpy(image, places):
    down, across = ((1 - abs(places[..., axis, None] - range(image.shape[axis + 1]))).clip(0) for axis in (0, 1))
    return np.einsum("ijh,ijw,chw->cij", down, across, image)


if __name__ == "__main__":
    if not hybrid.nd.cuda(0).exist:
        print("This example needs an NVIDIA GPU, and pip install 'hybrid-script[cuda]'")
        sys.exit()
    rng = np.random.default_rng(0)
    image, places = rng.random((3, 20, 20), "float32"), np.float32(rng.uniform(-2, 21, (12, 16, 2)))
    sampled = grid_sample(Tensor(image).to("cuda"), Tensor(places).to("cuda"))
    print(f"The result is on {sampled.device}.")
    np.testing.assert_allclose(sampled.asnumpy(), grid_sample_in_numpy(image, places), atol=1e-5)
    print("The results agree.")
