"""How to propose the rewrites of scans."""

from hybrid.ir import nodes as ir
from hybrid.transforms.rewrites import SetKind
from hybrid.transforms.rewrites.scan_blocks import SplitScan
from hybrid.transforms.rewrites.scans import Carry, Isolate
from hybrid.transforms.rewrites.softmax import RescaleOnce
from tests.fuzz import scan_generator as programs
from tests.fuzz.schedule_proposers import Proposer, plain


def split_scan(site):
    names = map(site.fresh, ("summaries", "carries", "blocks"))
    return SplitScan(site.name, site.factor(), *names, fan=site.pick([1, 2, 3]), lean=site.pick([False, True]))


def scan_in_lanes(site):
    """A GPU has none, so there it gets a width that is refused."""
    return SetKind(site.name, ir.LoopKind.VECTOR, 3 if site.on_gpu else site.pick([2, 4, 8]), scans=True)


PROPOSERS = {
    RescaleOnce: Proposer(plain(RescaleOnce), (programs.softmax,)),
    Carry: Proposer(lambda s: Carry(s.name, s.tensor().name, s.fresh("last")), (programs.scan,)),
    Isolate: Proposer(lambda s: Isolate(s.name, s.pick([False, True])), (programs.scan,), after=(Carry,)),
    SplitScan: Proposer(split_scan, (programs.scan,), after=(Carry, Isolate)),
    "Scan in lanes": Proposer(scan_in_lanes, (programs.scan,), after=(Carry, Isolate)),
}
