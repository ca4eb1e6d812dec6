"""The native half of a call, in the same dialect as the thread pool. These functions are compiled, never called.

The first four are Python builtins: each takes a table of addresses as its `self`, and then the address of its
arguments. They use CPython's stable API, and read the fields of NumPy's array struct, which are part of its ABI, and
the slots of a GPU's array, which CPython lays out in alphabetical order.
"""

import time
from typing import Any

from hybrid.codegen.cpu.abi import WORD, Header
from hybrid.codegen.function import Intrinsic
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64

LONGEST_FINGERPRINT = 512 * WORD

read: Any = Intrinsic("atomic_read")
write: Any = Intrinsic("atomic_write")
call: Any = Intrinsic("call")
address_of: Any = Intrinsic("address_of")
few_words: Any = Intrinsic("local", (INT64, 8))
many_words: Any = Intrinsic("local", (INT64, LONGEST_FINGERPRINT // WORD))
load: Any = Intrinsic("load", (1, 1))
store: Any = Intrinsic("store")
double_at: Any = Intrinsic("pointer", (FLOAT64,))
single_at: Any = Intrinsic("pointer", (FLOAT32,))
single: Any = Intrinsic("convert", (FLOAT32, 1))

# Offsets into Python's objects. An array's flags and rank are 32 bits wide; its dtype's kind, byte order and number
# fill one word.
TYPE, FLOAT_VALUE, DTYPE_WORD = (object.__basicsize__ + WORD * n for n in (-1, 0, 1))
DATA, RANK, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = (object.__basicsize__ + WORD * n for n in range(7))
ADDRESS, DEVICE, LAYOUT, OWNER, STREAM = (object.__basicsize__ + WORD * n for n in range(5))
ALIGNED_AND_WRITABLE, LOW_HALF = 0x500, 2**32 - 1

# Offsets into the table.
TUPLE_SIZE, TUPLE_ITEM, NEW_BYTES, NEW_INT, NEW_FLOAT, INT_BITS, INT_OR_OVERFLOW, DROP = range(0, 8 * WORD, WORD)
RAISED, RELEASE_GIL, TAKE_GIL, RUN_HANDLERS, THIS_THREAD, CLOCK = range(8 * WORD, 14 * WORD, WORD)
ARRAY_TYPE, DEVICE_ARRAY_TYPE, INT_TYPE, MAIN_THREAD, POLL, TABLE_BYTES = range(14 * WORD, 20 * WORD, WORD)

# A slot says which value fills a word of the frame. An array's bytes lie from LOW to HIGH past its address.
# An ADDRESS is an int or a DeviceArray. A SINGLE is rounded to float32, and has the first half of its word.
OFFSET, POSITION, KIND, LOW, HIGH, SLOT_BYTES = range(0, 6 * WORD, WORD)
READ_ARRAY, WRITTEN_ARRAY, READ_ADDRESS, WRITTEN_ADDRESS, INTEGER, FLOAT, SINGLE = range(7)
IS_WRITTEN = 1  # a bit of an array's kind

# Offsets into a watch.
WATCH_POLL, WATCH_TABLE, THREAD_STATE, STOPPED, DUE = range(0, 5 * WORD, WORD)
WATCH, MONOTONIC = WORD * Header.WATCH, time.CLOCK_MONOTONIC
NANOSECONDS_BETWEEN_HANDLERS = 100_000_000  # taking the GIL from a busy thread costs 5 ms


def fingerprint(table_array: int, args: int, _2: int, _3: int, _4: int) -> int:
    """(values) gives bytes: their count and types, arrays' layouts and ints' widths. Empty if they would be long.

    A GPU's array is known by the identities of its parts, so whoever keeps its fingerprint must keep its layout too.
    """
    table, values = read(table_array + DATA), read(args)
    start, overflow = address_of(many_words()), address_of(few_words())
    count, end = call(read(table + TUPLE_SIZE), values, 0, 0, 0, 0), start + WORD
    write(start, count)
    for position in range(count):
        value = call(read(table + TUPLE_ITEM), values, position, 0, 0, 0)
        kind = read(value + TYPE)
        rank = read(value + RANK) & LOW_HALF if kind == read(table + ARRAY_TYPE) else 0
        if end + WORD * (5 + 2 * rank) > start + LONGEST_FINGERPRINT:
            end = start
            break
        detail = layout = 0
        if kind == read(table + ARRAY_TYPE):
            detail = read(read(value + DTYPE) + DTYPE_WORD)
            layout = rank << 32 | read(value + FLAGS) & ALIGNED_AND_WRITABLE
        elif kind == read(table + DEVICE_ARRAY_TYPE):
            detail, layout = read(read(value + OWNER) + TYPE), read(value + LAYOUT)
        elif kind == read(table + INT_TYPE):
            write(overflow, 0)
            number = call(read(table + INT_OR_OVERFLOW), value, overflow, 0, 0, 0)
            detail, layout = read(overflow), 0 if -(1 << 31) <= number < 1 << 31 else 1
        write(end, kind)
        write(end + WORD, detail)
        write(end + 2 * WORD, layout)
        end += 3 * WORD
        if kind == read(table + DEVICE_ARRAY_TYPE):
            write(end, read(value + DEVICE))
            write(end + WORD, call(read(table + INT_BITS), read(value + STREAM), 0, 0, 0, 0))
            end += 2 * WORD
        for axis in range(rank):
            write(end, read(read(value + SHAPE) + WORD * axis))
            write(end + WORD, read(read(value + STRIDES) + WORD * axis))
            end += 2 * WORD
    result: int = call(read(table + NEW_BYTES), start, end - start, 0, 0, 0)
    return result


def fill(table_array: int, args: int, _2: int, _3: int, _4: int) -> int:
    """(frame, slots, values) gives 1, or 0 if the bytes of a written array may meet another's."""
    table, frame, values = read(table_array + DATA), read(read(args) + DATA), read(args + 2 * WORD)
    first = read(read(args + WORD) + DATA)
    end = first + SLOT_BYTES * read(read(read(args + WORD) + SHAPE))
    apart = 1
    for slot in range(first, end, SLOT_BYTES):
        value, kind = call(read(table + TUPLE_ITEM), values, read(slot + POSITION), 0, 0, 0), read(slot + KIND)
        if value == 0:
            return 0
        if kind <= WRITTEN_ARRAY:
            word = read(value + DATA)
        elif kind <= INTEGER:
            if read(value + TYPE) == read(table + DEVICE_ARRAY_TYPE):
                value = read(value + ADDRESS)
            word = call(read(table + INT_BITS), value, 0, 0, 0, 0)
            if word == -1 and call(read(table + RAISED), 0, 0, 0, 0, 0) != 0:
                return 0
        else:
            number = call(read(table + NEW_FLOAT), value, 0, 0, 0, 0)
            if number == 0:
                return 0
            word = read(number + FLOAT_VALUE)
            call(read(table + DROP), number, 0, 0, 0, 0)
        for other in range(first, slot if kind < INTEGER else first, SLOT_BYTES):  # the arrays come first
            there = read(frame + read(other + OFFSET))
            if (
                (kind | read(other + KIND)) & IS_WRITTEN != 0
                and word + read(slot + LOW) < there + read(other + HIGH)
                and there + read(other + LOW) < word + read(slot + HIGH)
            ):
                apart = 0
        place = frame + read(slot + OFFSET)
        write(place, word)
        if kind == SINGLE:
            store(single_at(place), 0, single(load(double_at(place), 0)))
    result: int = call(read(table + NEW_INT), apart, 0, 0, 0, 0)
    return result


def run(table_array: int, args: int, _2: int, _3: int, _4: int) -> int:
    """(main, frame) runs a kernel without the GIL. It gives the fault, or raises what a signal's handler raised."""
    table, frame, watch = read(table_array + DATA), read(read(args + WORD) + DATA), address_of(few_words())
    main = call(read(table + INT_BITS), read(args), 0, 0, 0, 0)
    write(watch + WATCH_POLL, read(table + POLL))
    write(watch + WATCH_TABLE, table)
    write(watch + STOPPED, 0)
    write(watch + DUE, 0)
    is_main = call(read(table + THIS_THREAD), 0, 0, 0, 0, 0) == read(table + MAIN_THREAD)
    write(frame + WATCH, watch if is_main else 0)  # handlers run on no other thread
    write(watch + THREAD_STATE, call(read(table + RELEASE_GIL), 0, 0, 0, 0, 0))
    fault = call(main, frame, frame, 0, 0, 0)
    call(read(table + TAKE_GIL), read(watch + THREAD_STATE), 0, 0, 0, 0)
    return 0 if read(watch + STOPPED) != 0 else call(read(table + NEW_INT), fault, 0, 0, 0, 0)


def invoke(table_array: int, args: int, _2: int, _3: int, _4: int) -> int:
    """(function, a, b, c, d) calls a short function of four integers, without the GIL."""
    table, words = read(table_array + DATA), address_of(few_words())
    for at in range(0, 5 * WORD, WORD):
        write(words + at, call(read(table + INT_BITS), read(args + at), 0, 0, 0, 0))
    state = call(read(table + RELEASE_GIL), 0, 0, 0, 0, 0)
    word = call(
        read(words), read(words + WORD), read(words + 2 * WORD), read(words + 3 * WORD), read(words + 4 * WORD), 0
    )
    call(read(table + TAKE_GIL), state, 0, 0, 0, 0)
    result: int = call(read(table + NEW_INT), word, 0, 0, 0, 0)
    return result


def poll(watch: int, _1: int, _2: int, _3: int, _4: int) -> int:
    """Whether to stop. Any thread may ask; the caller's own also runs Python's signal handlers, now and then."""
    table, clock = read(watch + WATCH_TABLE), address_of(few_words())
    if read(watch + STOPPED) == 0 and call(read(table + THIS_THREAD), 0, 0, 0, 0, 0) == read(table + MAIN_THREAD):
        call(read(table + CLOCK), MONOTONIC, clock, 0, 0, 0)
        now, due = read(clock) * 1_000_000_000 + read(clock + WORD), read(watch + DUE)
        if now >= due:
            write(watch + DUE, now + NANOSECONDS_BETWEEN_HANDLERS)
            if due != 0:
                call(read(table + TAKE_GIL), read(watch + THREAD_STATE), 0, 0, 0, 0)
                write(watch + STOPPED, call(read(table + RUN_HANDLERS), 0, 0, 0, 0, 0) & 1)
                call(read(table + RELEASE_GIL), 0, 0, 0, 0, 0)
    stopped: int = read(watch + STOPPED)
    return stopped
