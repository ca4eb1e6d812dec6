"""The handler that XLA calls, in the same dialect as the thread pool. These functions are compiled, never called.

One handler serves every kernel. A call's only attribute is a plan: an array of words, which starts with those named
below. It is followed by the kernel's frame, with room for the buffers' addresses. The handler works on a copy of that,
with memory of its own, so any number of executions may run at once.
"""

from typing import Any

from hybrid.codegen.cpu.abi import ALIGNMENT, WORD, Header
from hybrid.codegen.function import Intrinsic
from hybrid.ir.dtypes import INT64
from hybrid.runtime.cuda.launch_program import CONTEXT, SCRIPT, STREAM, STREAM_CONTEXT, TABLE
from hybrid.runtime.pool_program import THREADS

ENVIRONMENT_WORDS = 16  # more than any system's fenv_t
LONGEST_MESSAGE = 4096  # bytes

read: Any = Intrinsic("atomic_read")
write: Any = Intrinsic("atomic_write")
call: Any = Intrinsic("call")
address_of: Any = Intrinsic("address_of")
few_words: Any = Intrinsic("local", (INT64, ENVIRONMENT_WORDS))
message_words: Any = Intrinsic("local", (INT64, LONGEST_MESSAGE // WORD))

# Offsets into a plan. First come the addresses that every plan has alike.
MALLOC, FREE, MEMCPY, GET_ENVIRONMENT, SET_ENVIRONMENT, ENVIRONMENT, CURRENT_POOL = range(0, 7 * WORD, WORD)
REFUSE, DIGITS, OUT_OF_MEMORY = range(7 * WORD, 10 * WORD, WORD)
MAIN, MESSAGES, SHARED_BYTES, SCRATCH_BYTES, FRAME_BYTES, FIRST_BUFFER, FRAME = range(10 * WORD, 17 * WORD, WORD)

# A message is a list of pieces, each of three words: the address of a text, its length, and what comes after it.
END, VALUE, BOUND = range(3)

# On a GPU the frame's SCRIPT is at first a list of cards, which a zero ends. A card's outcomes count on from a message.
CARD_SCRIPT, PERFORM, MESSAGES_BEFORE, CARD_BYTES = range(0, 4 * WORD, WORD)
UNKNOWN_CARD = 1

SHARED, SCRATCH, POOL = (WORD * word for word in (Header.SHARED, Header.SCRATCH, Header.POOL))
POOL_THREADS, LINE, LOW_HALF = THREADS, ALIGNMENT, 2**32 - 1

xla: Any = None  # each of its attributes is replaced by a number from XLA's header


def handle(request: int, _1: int, _2: int, _3: int, _4: int) -> int:
    extension = read(request + xla.extension)
    if extension != 0 and read(extension + xla.extension_type) & LOW_HALF == xla.asks_for_metadata:
        metadata = read(extension + xla.metadata)
        write(metadata + xla.version_size, xla.version_bytes)
        write(metadata + xla.version_extension, 0)
        write(metadata + xla.version_numbers, xla.version)
        write(metadata + xla.traits, 0)
        return 0

    plan = read(read(read(request + xla.attributes)) + xla.array_data)
    pool, threads = read(read(plan + CURRENT_POOL)), 1
    if read(plan + FRAME + POOL) != 0:  # the kernel has tasks
        threads = read(pool + POOL_THREADS)
    frame_bytes, shared_bytes = read(plan + FRAME_BYTES), read(plan + SHARED_BYTES)
    size = frame_bytes + LINE + shared_bytes + threads * read(plan + SCRATCH_BYTES)
    frame = call(read(plan + MALLOC), size, 0, 0, 0, 0)
    if frame == 0:
        error: int = call(read(plan + REFUSE), request, plan, read(plan + OUT_OF_MEMORY), 0, 0)
        return error
    call(read(plan + MEMCPY), frame, plan + FRAME, frame_bytes, 0, 0)
    memory = (frame + frame_bytes + LINE - 1) // LINE * LINE
    write(frame + SHARED, memory)
    write(frame + SCRATCH, memory + shared_bytes)
    write(frame + POOL, pool)
    inputs, buffers = read(request + xla.input_count), frame + read(plan + FIRST_BUFFER)
    for number in range(inputs):
        write(buffers + WORD * number, read(read(read(request + xla.inputs) + WORD * number) + xla.buffer_data))
    for number in range(read(request + xla.output_count)):
        output = read(read(request + xla.outputs) + WORD * number)
        write(buffers + WORD * (inputs + number), read(output + xla.buffer_data))

    # XLA's threads flush subnormal numbers to zero and ours do not, so the answer would depend on who ran what.
    environment = address_of(few_words())
    call(read(plan + GET_ENVIRONMENT), environment, 0, 0, 0, 0)
    call(read(plan + SET_ENVIRONMENT), read(plan + ENVIRONMENT), 0, 0, 0, 0)
    fault = call(read(plan + MAIN), frame, frame, 0, 0, request)
    call(read(plan + SET_ENVIRONMENT), environment, 0, 0, 0, 0)
    error = 0
    if fault != 0:
        message = read(read(plan + MESSAGES) + WORD * (fault - 1))
        error = call(read(plan + REFUSE), request, plan, message, read(frame), read(frame + WORD))
    call(read(plan + FREE), frame, 0, 0, 0, 0)
    return error


def on_gpu(frame: int, _1: int, _2: int, _3: int, request: int) -> int:
    """The main function of a plan for GPUs. It finds the script for the context that XLA's stream belongs to."""
    arguments, context, card = address_of(few_words()), address_of(few_words()), read(frame + SCRIPT)
    write(arguments + xla.stream_size, xla.stream_bytes)
    write(arguments + xla.stream_extension, 0)
    write(arguments + xla.stream_context, read(request + xla.context))
    if call(read(read(request + xla.api) + xla.get_stream), arguments, 0, 0, 0, 0) != 0:
        return UNKNOWN_CARD
    write(frame + STREAM, read(arguments + xla.stream))
    while read(card + CARD_SCRIPT) != 0:
        table = read(read(card + CARD_SCRIPT) + TABLE)
        error = call(read(table + STREAM_CONTEXT), read(frame + STREAM), context, 0, 0, 0) & LOW_HALF
        if error == 0 and read(context) == read(table + CONTEXT):
            write(frame + SCRIPT, read(card + CARD_SCRIPT))
            outcome = call(read(card + PERFORM), frame, 0, 0, 0, 0)
            fault: int = 0 if outcome == 0 else outcome + read(card + MESSAGES_BEFORE)
            return fault
        card += CARD_BYTES
    return UNKNOWN_CARD


def refuse(request: int, plan: int, piece: int, value: int, bound: int) -> int:
    copy, digits = read(plan + MEMCPY), read(plan + DIGITS)  # the ten, and then a minus sign
    text = end = address_of(message_words())
    while True:
        call(copy, end, read(piece), read(piece + WORD), 0, 0)
        end += read(piece + WORD)
        if read(piece + 2 * WORD) == END:
            break
        number = value if read(piece + 2 * WORD) == VALUE else bound
        if number < 0:
            call(copy, end, digits + 10, 1, 0, 0)
            end += 1
        base, power = -10 if number < 0 else 10, 1  # the least integer has no negation, but a tenth of it has
        high, last = number // base, number % base * (base // 10)
        while power <= high:
            power *= 10
        while power > 1:
            power //= 10
            call(copy, end, digits + high // power % 10, 1, 0, 0)
            end += 1
        call(copy, end, digits + last, 1, 0, 0)
        end, piece = end + 1, piece + 3 * WORD
    arguments = address_of(few_words())
    write(arguments + xla.error_size, xla.error_bytes)
    write(arguments + xla.error_extension, 0)
    write(arguments + xla.error_message, text)
    write(arguments + xla.error_code, xla.invalid_argument)
    error: int = call(read(read(request + xla.api) + xla.create_error), arguments, 0, 0, 0, 0)
    return error
