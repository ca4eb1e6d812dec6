"""hybrid, on the kernels as written."""

from functools import cache

import hybrid
from benchmarks.peers import Adapter

_kernel = cache(hybrid.kernel)

ADAPTER = Adapter(lambda row, workload: {"kernel": _kernel(workload.kernel)})
