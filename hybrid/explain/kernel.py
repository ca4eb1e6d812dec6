"""The report that `k.explain` gives."""

from collections.abc import Sequence
from typing import Any

from hybrid.driver.loading import AnyBuild
from hybrid.explain.account import Account
from hybrid.explain.document import Note, Section
from hybrid.explain.report import Report
from hybrid.frontends.script.source import Source
from hybrid.frontends.signature import Translation
from hybrid.ir.printer import show
from hybrid.runtime.builds import Build

_GONE = Note("no loop is left: it was unrolled while compiling, or had nothing to do")


def explain(
    source: Source, build: AnyBuild, translation: Translation, sizes: Sequence[int], leaves: Sequence[Any]
) -> Report:
    scalars = [*(leaves[position] for position in translation.scalar_positions), *translation.constants]
    account = Account(build, sizes, scalars)
    device = "the CPU" if isinstance(build, Build) else "a GPU"
    answers = build.answers if isinstance(build, Build) else ()
    general = ["Some extents are left to run time, so this code serves other shapes too."] if sizes else []
    sections = [
        Section(
            f"{account.signature()}, on {device}", (*general, *account.margin.listings(source, _GONE, lambda _: True))
        ),
        Section("Loops with no line of their own", tuple(account.margin.sourceless)),
        Section("Tuned by measuring", tuple(f"{question} = {answer}" for question, answer in answers)),
        Section("Key", tuple(account.terms())),
        Section("Work", tuple(account.work())),
        Section("Checks left to run time", tuple(account.checks() or ["none"])),
        Section("Launches", tuple(account.launches())),
        Section("Schedule", tuple(account.steps() or ["the loops run as they are written"]), is_detail=True),
    ]
    return Report.of([section for section in sections if section.parts], show(build.scheduled))
