"""The rewrites. Each checks its own legality, so any list of them either keeps the answer or is refused."""

from hybrid.transforms.rewrites.buffers import Expand, Relayout, Rename, Shrink, StoreNarrow, Substitute
from hybrid.transforms.rewrites.dot_products import GroupTerms
from hybrid.transforms.rewrites.guards import (
    EliminateGuards,
    PredicateLoads,
    Rectify,
    Simplify,
    Sink,
    Skip,
    Speculate,
    Tighten,
)
from hybrid.transforms.rewrites.iteration import Align, Collapse, Pad, Reorder, Shift, Unschedule, Widen, ZeroPad
from hybrid.transforms.rewrites.kinds import SetKind
from hybrid.transforms.rewrites.partitioning import Partition
from hybrid.transforms.rewrites.plain_sums import PlainSum
from hybrid.transforms.rewrites.prefetching import NonTemporal, Pipeline, Prefetch
from hybrid.transforms.rewrites.producers import ComputeAt, Inline
from hybrid.transforms.rewrites.regrouping import Group, Narrow, Separate
from hybrid.transforms.rewrites.search import Locate
from hybrid.transforms.rewrites.splitting import By, Cut, Split, Tail
from hybrid.transforms.rewrites.staging import Pack, Stage
from hybrid.transforms.rewrites.statements import Enclose, Fission, Fuse, Move, NameValue, Unfold
from hybrid.transforms.rewrites.step import Step
from hybrid.transforms.rewrites.tensorize import Tensorize
from hybrid.transforms.rewrites.versioning import Limit, Specialise, VersionOnNan
