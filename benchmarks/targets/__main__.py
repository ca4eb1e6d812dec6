"""Time hybrid on products of many sizes, on AVX2, on more work, on a busy machine, and on tiny and first calls."""

import argparse
import sys

from benchmarks import report
from benchmarks.rounds import add_rounds_option
from benchmarks.targets import calls, interfaces, load, recurrences, sizes

SECTIONS = {
    "sizes": sizes.native,
    "avx2": sizes.avx2,
    "growth": load.growth,
    "neighbour": load.neighbour,
    "small_call": interfaces.small_calls,
    "first_call": calls.first_call,
    "recurrences": recurrences.long_recurrences,
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=f"default: {' '.join(SECTIONS)}")
    add_rounds_option(parser, default=3)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    for name in options.sections:
        print(SECTIONS[name](options.rounds), end="\n\n", flush=True)
    print(report.setting([], options.rounds))


if __name__ == "__main__":
    main(sys.argv[1:])
