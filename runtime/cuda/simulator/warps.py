"""The threads of one block, and what happens when they meet: each makes a request, and each gets an answer.

The layouts of fragments are those of the PTX manual, "Matrix Fragments for mma.m16n8k16 with floating point type" and
"Warp-level matrix load instruction: ldmatrix". They are spelled here as it spells them, and not as the generator does.
"""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from hybrid.codegen.cuda.abi import WARP
from hybrid.codegen.function import Intrinsic
from hybrid.ir.dtypes import DType
from hybrid.runtime.cuda.simulator.memory import Clock, Shared, Undefined
from hybrid.runtime.cuda.simulator.numbers import values_of_bits

Request = tuple[int, tuple[Any, ...]]
Thread = Generator[Request, Any, None]

Requests = Sequence[tuple[Any, ...]]

_LANE = np.arange(32)[:, None]
_GROUP, _IN_GROUP = _LANE >> 2, _LANE % 4
_A, _B, _C = np.arange(8), np.arange(4), np.arange(4)
_A_ELEMENTS = _GROUP + 8 * np.isin(_A, (2, 3, 6, 7)), _IN_GROUP * 2 + (_A & 1) + 8 * (_A >= 4)
_B_ELEMENTS = _IN_GROUP * 2 + (_B & 1) + 8 * (_B >= 2), _GROUP + 0 * _B
_C_ELEMENTS = _GROUP + 8 * (_C >= 2), _IN_GROUP * 2 + (_C & 1)


def run_block(threads: Sequence[Thread], places: Sequence[Intrinsic], clock: Clock) -> None:
    """Runs the threads in turn, and lets a group go on once all of it has reached the same meeting."""
    sizes = [_group_size(place, len(threads)) for place in places]
    waiting: dict[tuple[int, int], dict[int, Request]] = {}  # by the group's size and its first thread
    ready: list[tuple[int, Any]] = [(number, None) for number in reversed(range(len(threads)))]
    while ready:
        number, answer = ready.pop()
        clock.run(number)
        try:
            request = threads[number].send(answer)
        except StopIteration:
            continue
        size = sizes[request[0]]
        first = number - number % abs(size)
        group = waiting.setdefault((size, first), {})
        group[number] = request
        if len(group) == abs(size):
            del waiting[size, first]
            members = range(first, first + abs(size))
            answers = _meet([group[member] for member in members], places, first, clock)
            ready += zip(reversed(members), reversed(answers), strict=True)
    for (size, first), group in waiting.items():
        absent = next(number for number in range(first, first + abs(size)) if number not in group)
        clock.run(stuck := min(group))
        meeting = places[group[stuck][0]].family
        raise Undefined(f"it waits at {meeting}, but thread {absent} has diverged and never comes")


def _group_size(place: Intrinsic, threads: int) -> int:
    """Negative for a block, which is not the same group as a team of that many."""
    if place.family in ("sync_block", "any_in_block"):
        return -threads
    lanes = WARP if place.family in ("mma", "load_squares") else place.parameters[0]
    assert isinstance(lanes, int)
    return lanes


def _meet(requests: list[Request], places: Sequence[Intrinsic], first: int, clock: Clock) -> list[Any]:
    place, arguments = places[requests[0][0]], [given for _, given in requests]
    is_vote = place.family.startswith("any_in_")  # the one kind that threads may reach at different places
    for lane, (other, _) in enumerate(requests):
        if other != requests[0][0] and not (is_vote and places[other] == place):
            raise Undefined(f"threads {first} and {first + lane} have diverged, and wait at different places")
    match place.family, place.parameters:
        case "shuffle", _:
            return shuffle(arguments)
        case "mma", (DType() as half,):
            return mma(half, arguments)
        case "load_squares", (int(count), order):
            return load_squares(count, order == "transposed", arguments, clock, first)
        case _, (int(lanes),):
            clock.sync_team(lanes, first // lanes)
        case _:
            clock.sync_block()
    return [is_vote and any(failed for (failed,) in arguments)] * len(requests)


def pack(low: int, high: int) -> int:
    return low | high << 16


def shuffle(requests: Requests) -> list[Any]:
    if any(not 0 < distance < len(requests) for _, distance in requests):
        raise Undefined("a shuffle reads from a lane outside its team")
    return [requests[lane ^ distance][0] for lane, (_, distance) in enumerate(requests)]


def mma(half: DType, requests: Requests) -> list[Any]:
    value = values_of_bits(half)
    halves = np.array([[value[pair >> shift & 0xFFFF] for pair in lane[:6] for shift in (0, 16)] for lane in requests])
    a, b, c = np.empty((16, 16)), np.empty((16, 8)), np.empty((16, 8))
    a[_A_ELEMENTS], b[_B_ELEMENTS], c[_C_ELEMENTS] = halves[:, :8], halves[:, 8:], [lane[6:] for lane in requests]
    sums: list[Any] = (c + (a[:, :, None] * b).sum(axis=1)).astype(np.float32)[_C_ELEMENTS].tolist()
    return sums


def load_squares(count: int, transposed: bool, requests: Requests, clock: Clock, first_thread: int) -> list[Any]:
    rows = []
    for lane, (pointer, at) in enumerate(requests):
        if not isinstance(pointer, Shared) or pointer.size != 2:
            raise Undefined("ldmatrix reads only 16-bit elements of shared memory")
        if lane < 8 * count:
            clock.run(first_thread + lane)
            rows.append(pointer.load_wide(8, at))
    squares = np.array(rows).reshape(count, 8, 8)
    pairs = (squares.transpose(0, 2, 1) if transposed else squares).reshape(count, 32, 2)
    registers: list[Any] = (pairs[..., 0] | pairs[..., 1] << 16).T.tolist()
    return registers
