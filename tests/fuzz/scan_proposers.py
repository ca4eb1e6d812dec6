"""How to propose the rewrites of scans."""

from hybrid.transforms.rewrites.softmax import RescaleOnce
from tests.fuzz import scan_generator as programs
from tests.fuzz.schedule_proposers import Proposer, plain

PROPOSERS = {
    RescaleOnce: Proposer(plain(RescaleOnce), (programs.softmax,)),
}
