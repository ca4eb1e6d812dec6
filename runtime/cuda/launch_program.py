"""The native half of a GPU call, in the same dialect as the thread pool. These functions are compiled, never called.

A call is a frame of words, which starts as the CPU's does. It names a script, which lists the launches with where in
the frame each finds its arguments. Python and XLA both enter here, and a further launch costs little but the driver's.
"""

from typing import Any

from hybrid.codegen.cpu.abi import WORD, Header
from hybrid.codegen.cuda import abi
from hybrid.codegen.function import Intrinsic
from hybrid.ir.dtypes import INT64

read: Any = Intrinsic("atomic_read")
write: Any = Intrinsic("atomic_write")
call: Any = Intrinsic("call")
address_of: Any = Intrinsic("address_of")
few_words: Any = Intrinsic("local", (INT64, 8))
many_words: Any = Intrinsic("local", (INT64, abi.MOST_PARAMETER_BYTES // WORD))

# Offsets into a device's table: its context and its pool of memory, and the addresses of the driver's functions.
CONTEXT, POOL, GET_CONTEXT, PUSH_CONTEXT, POP_CONTEXT, STREAM_CONTEXT, ALLOCATE, FREE = range(0, 8 * WORD, WORD)
LAUNCH, CLEAR, DOWNLOAD, SYNCHRONIZE, IS_CAPTURING, TABLE_BYTES = range(8 * WORD, 14 * WORD, WORD)

# Offsets into a frame. From ARGUMENTS come the arrays' addresses, the workspace's, and then the scalars.
VALUE, BOUND = WORD * Header.FAULT_VALUE, WORD * Header.FAULT_BOUND
STREAM, SCRIPT, ZERO, ARGUMENTS = range(WORD * len(Header), WORD * (len(Header) + 4), WORD)

# Offsets into a script. After the table come the addresses of three functions below. RECORD is where the frame has the
# status record's address, or 0 if no kernel can fault. OUTCOME is what the call gives if none does.
TABLE, IN_CONTEXT, SUBMIT, ENQUEUE, RECORD, OUTCOME = range(0, 6 * WORD, WORD)
# The rest has three parts, and these say where each ends: the places in the frame of the addresses that must be
# aligned, the launches, and the launch that asserts that there was no fault.
ALIGNED_END, LAUNCHES_END, ASSERTION_END, ALIGNED = range(6 * WORD, 10 * WORD, WORD)

# Offsets into a launch. Each argument is a word of the frame plus a number, and has the place of the one and the other.
FUNCTION, BLOCKS, THREADS, SHARED_BYTES, COUNT, PARAMETERS = range(0, 6 * WORD, WORD)

# What a call gives, if not 0. The kernels' faults follow HOST_FAULT. A driver's error leaves its code at VALUE.
DRIVER_FAILED, MISALIGNED, HOST_FAULT = range(1, 4)

ALIGNMENT, STATUS_BYTES, LOW_HALF = abi.ALIGNMENT, WORD * len(abi.Status), 2**32 - 1
STATUS_FAULT, STATUS_VALUE, STATUS_BOUND = (WORD * word for word in abi.Status)
NOT_INITIALIZED = 3  # of the driver's errors


def in_context(table: int, function: int, first: int, second: int, _4: int) -> int:
    """`function(table, first, second)`, with the device's context current. A driver's error is given negated."""
    context, current = read(table + CONTEXT), address_of(few_words())
    if context == 0:  # in a forked child
        return -NOT_INITIALIZED
    write(current, 0)
    result: int = -(call(read(table + GET_CONTEXT), current, 0, 0, 0, 0) & LOW_HALF)
    switches = result == 0 and read(current) != context
    if switches:
        result = -(call(read(table + PUSH_CONTEXT), context, 0, 0, 0, 0) & LOW_HALF)
    if result == 0:
        result = call(function, table, first, second, 0, 0)
        if switches:
            call(read(table + POP_CONTEXT), current, 0, 0, 0, 0)
    return result


def allocate(table: int, size: int, stream: int, _3: int, _4: int) -> int:
    start = address_of(few_words())
    error = call(read(table + ALLOCATE), start, size, read(table + POOL), stream, 0) & LOW_HALF
    result: int = read(start) if error == 0 else -error
    return result


def free(table: int, start: int, stream: int, _3: int, _4: int) -> int:
    result: int = -(call(read(table + FREE), start, stream, 0, 0, 0) & LOW_HALF)
    return result


def perform(frame: int, _1: int, _2: int, _3: int, _4: int) -> int:
    """Makes a call, and gives its outcome."""
    script = read(frame + SCRIPT)
    for place in range(script + ALIGNED, script + read(script + ALIGNED_END), WORD):
        if read(frame + read(place)) % ALIGNMENT != 0:
            return MISALIGNED
    fault: int = call(read(script + IN_CONTEXT), read(script + TABLE), read(script + SUBMIT), frame, script, 0)
    if fault < 0:
        write(frame + VALUE, -fault)
        return DRIVER_FAILED
    outcome: int = HOST_FAULT + fault if fault != 0 else read(script + OUTCOME)
    return outcome


def submit(table: int, frame: int, script: int, _3: int, _4: int) -> int:
    """Gives the status record's fault. It waits only if a kernel can fault and no CUDA graph is being captured."""
    first, end = script + read(script + ALIGNED_END), script + read(script + LAUNCHES_END)
    if read(script + RECORD) == 0:
        error: int = call(read(script + ENQUEUE), table, frame, first, end, 0)
        return -error
    status, stream, found = read(frame + read(script + RECORD)), read(frame + STREAM), address_of(few_words())
    write(found, 0)
    error = call(read(table + IS_CAPTURING), stream, found, 0, 0, 0) & LOW_HALF
    is_captured = read(found) != 0
    if error == 0:
        error = call(read(table + CLEAR), status, 0, STATUS_BYTES, stream, 0) & LOW_HALF
    if error == 0:
        end = script + read(script + ASSERTION_END) if is_captured else end
        error = call(read(script + ENQUEUE), table, frame, first, end, 0)
    write(found + STATUS_FAULT, 0)
    if error == 0 and not is_captured:
        error = call(read(table + DOWNLOAD), found, status, STATUS_BYTES, stream, 0) & LOW_HALF
    if error == 0 and not is_captured:
        error = call(read(table + SYNCHRONIZE), stream, 0, 0, 0, 0) & LOW_HALF
        write(frame + VALUE, read(found + STATUS_VALUE))
        write(frame + BOUND, read(found + STATUS_BOUND))
    fault: int = read(found + STATUS_FAULT) if error == 0 else -error
    return fault


def enqueue(table: int, frame: int, launch: int, end: int, _4: int) -> int:
    """Gives the driver's error, or 0."""
    config, values, pointers = address_of(few_words()), address_of(many_words()), address_of(many_words())
    # It is a CUlaunchConfig: the grid's three extents, the block's three and the shared bytes, each in half a word,
    # and then the stream and no attributes.
    write(config + 2 * WORD, 1 | 1 << 32)
    write(config + 4 * WORD, read(frame + STREAM))
    write(config + 5 * WORD, 0)
    write(config + 6 * WORD, 0)
    while launch < end:
        write(config, read(launch + BLOCKS) | 1 << 32)
        write(config + WORD, 1 | read(launch + THREADS) << 32)
        write(config + 3 * WORD, read(launch + SHARED_BYTES))
        parameter = launch + PARAMETERS
        for at in range(0, WORD * read(launch + COUNT), WORD):
            write(values + at, read(frame + read(parameter)) + read(parameter + WORD))
            write(pointers + at, values + at)
            parameter += 2 * WORD
        error: int = call(read(table + LAUNCH), config, read(launch + FUNCTION), pointers, 0, 0) & LOW_HALF
        if error != 0:
            return error
        launch = parameter
    return 0
