"""The threads of one block, and what happens when they meet: each makes a request, and each gets an answer.

The layouts of fragments are those of the PTX manual, "Matrix Fragments for mma" in each of its shapes, and
"Warp-level matrix load instruction: ldmatrix". They are spelled here as it spells them, and not as the generator does.
"""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from hybrid.codegen.cuda.abi import WARP
from hybrid.codegen.function import Intrinsic
from hybrid.ir.dtypes import DType
from hybrid.ir.generations import Shape
from hybrid.runtime.cuda.simulator.memory import Clock, Shared, Undefined

Request = tuple[int, tuple[Any, ...]]
Thread = Generator[Request, Any, None]

Requests = Sequence[tuple[Any, ...]]

_LANE = np.arange(32)[:, None]
_GROUP, _IN_GROUP = _LANE >> 2, _LANE % 4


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
        case "mma", (int(rows), int(columns), int(terms), DType() as left, DType() as right):
            return mma((rows, columns, terms), left, right, arguments)
        case "load_squares", (int(count), order):
            return load_squares(count, order == "transposed", arguments, clock, first)
        case _, (int(lanes),):
            clock.sync_team(lanes, first // lanes)
        case _:
            clock.sync_block()
    return [is_vote and any(failed for (failed,) in arguments)] * len(requests)


def pack(*parts: int) -> int:
    bits = 32 // len(parts)
    return sum(part % (1 << bits) << bits * number for number, part in enumerate(parts))


def shuffle(requests: Requests) -> list[Any]:
    if any(not 0 < distance < len(requests) for _, distance in requests):
        raise Undefined("a shuffle reads from a lane outside its team")
    return [requests[lane ^ distance][0] for lane, (_, distance) in enumerate(requests)]


def mma(shape: Shape, left: DType, right: DType, requests: Requests) -> list[Any]:
    """Each lane gives its registers of A, then of B, and then its elements of C."""
    (rows, columns, terms), each = shape, 4 // left.size  # elements in a register
    in_a, in_b, in_c = (np.arange(count // WARP) for count in (rows * terms, terms * columns, rows * columns))
    stacked, depth = rows // 8, _IN_GROUP * each
    a_elements = _GROUP + 8 * (in_a // each % stacked), depth + in_a % each + 4 * each * (in_a // each // stacked)
    b_elements = depth + in_b % each + 4 * each * (in_b // each), _GROUP + 0 * in_b
    c_elements = _GROUP + 8 * (in_c >= 2), _IN_GROUP * 2 + (in_c & 1)
    words = np.array([lane[: -len(in_c)] for lane in requests], "<u4")
    a, b, c = np.empty((rows, terms)), np.empty((terms, columns)), np.empty((rows, columns))
    a[a_elements] = words[:, : len(in_a) // each].copy().view(left.numpy)
    b[b_elements] = words[:, len(in_a) // each :].copy().view(right.numpy)
    c[c_elements] = [lane[-len(in_c) :] for lane in requests]
    exact = c + (a[:, :, None] * b).sum(axis=1)
    total = exact.astype(np.float32) if left.is_float else exact.astype(np.int64).astype(np.int32)
    sums: list[Any] = total[c_elements].tolist()
    return sums


def load_squares(count: int, transposed: bool, requests: Requests, clock: Clock, first_thread: int) -> list[Any]:
    rows = []
    for lane, (pointer, at) in enumerate(requests):
        if not isinstance(pointer, Shared) or pointer.size > 2:
            raise Undefined("ldmatrix reads only small elements of shared memory")
        if lane < 8 * count:
            clock.run(first_thread + lane)
            rows.append(np.array(pointer.load_wide(16 // pointer.size, at)).astype(f"<u{pointer.size}").view("<u2"))
    squares = np.array(rows, np.int64).reshape(count, 8, 8)
    pairs = (squares.transpose(0, 2, 1) if transposed else squares).reshape(count, 32, 2)
    registers: list[Any] = (pairs[..., 0] | pairs[..., 1] << 16).T.tolist()
    return registers
