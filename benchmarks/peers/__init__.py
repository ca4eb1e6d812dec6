"""The libraries that are timed. A new peer is one entry in PEERS, naming an `Adapter` that only its worker imports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np

from benchmarks.tables.core import Array, Workload

Formulations = dict[str, Callable[..., Array]]


@dataclass(frozen=True)
class Adapter:
    # The ways to write a row, by name. Each returns a finished contiguous array; all are timed and the fastest counts.
    formulations: Callable[[str, Workload], Formulations]
    # Conversions are not timed.
    from_numpy: Callable[[np.ndarray], Array] = np.asarray
    to_numpy: Callable[[Array], np.ndarray] = np.asarray


@dataclass(frozen=True)
class Peer:
    package: str
    adapter: str  # module:attribute
    environment: Mapping[str, str] = field(default_factory=dict)  # added to its process's

    @property
    def installed(self) -> bool:
        return find_spec(self.package) is not None


OURS = "hybrid"


def is_ours(column: str) -> bool:
    """We may have several columns, such as "hybrid vjp"."""
    return column.partition(" ")[0] == OURS


PEERS = {
    "numpy": Peer("numpy", "benchmarks.peers.numpy_peer:ADAPTER"),
    "torch": Peer("torch", "benchmarks.peers.torch_peer:EAGER"),
    "torch.compile": Peer("torch", "benchmarks.peers.torch_peer:COMPILED"),
    "jax.jit": Peer("jax", "benchmarks.peers.jax_peer:ADAPTER"),
    "numba": Peer("numba", "benchmarks.peers.numba_peer:ADAPTER"),
    "halide": Peer("halide", "benchmarks.peers.halide_peer:ADAPTER"),
    OURS: Peer("hybrid", "benchmarks.peers.hybrid_peer:ADAPTER"),
}
