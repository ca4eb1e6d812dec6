"""The thread pool's native half, in the same dialect as generated code. These functions are compiled, never called.

A launch cuts a loop into chunks and deals them out, a run of neighbours to each thread. A thread that finishes its
own takes the others', so nobody ever waits for a worker that has not woken. Claiming a chunk is one atomic step, and
the launch cannot end until that chunk is done. A worker reads the job only after a claim, so it is never a stale one.

PyTorch's OpenMP threads spin for milliseconds after each of its operators, and would take half of each core from our
workers. So a pool may have a team: the launches of one thread then run on those threads instead.
"""

from typing import Any

from hybrid.codegen.cpu.abi import INTERRUPTED, WORD, Header
from hybrid.codegen.function import Intrinsic
from hybrid.ir.dtypes import INT64

CORE_SET_BYTES = 128

read: Any = Intrinsic("atomic_read")
write: Any = Intrinsic("atomic_write")
add: Any = Intrinsic("atomic_add")
replace: Any = Intrinsic("atomic_replace")
call: Any = Intrinsic("call")
pause: Any = Intrinsic("pause")
address_of: Any = Intrinsic("address_of")
two_words: Any = Intrinsic("local", (INT64, 2))
core_set: Any = Intrinsic("local", (INT64, CORE_SET_BYTES // WORD))

# Offsets into a pool. What different threads write stands on different cache lines.
LINE = 128
THREADS, STOPPED, DRAIN, SLEEP, LOCK, UNLOCK, WAIT, BROADCAST, YIELD = range(0, 9 * WORD, WORD)
GET_CORE, GET_AFFINITY, SET_AFFINITY = range(9 * WORD, 12 * WORD, WORD)  # 0 where the system has none
LEAD, JOIN = range(12 * WORD, 14 * WORD, WORD)
TASK, FRAME, ITERATIONS, CHUNKS, FIRST_FAILED, FAULT, REPORTING, CALLER_CORE = range(LINE, LINE + 8 * WORD, WORD)
TEAM_OWNER, TEAM_START, TEAM_SIZE, TEAM_MEMBER, THIS_THREAD = range(2 * LINE, 2 * LINE + 5 * WORD, WORD)
BUSY, OUTSIDERS, DONE, EPOCH, SLEEPERS, MUTEX, CONDITION, UNCLAIMED = range(3 * LINE, 11 * LINE, LINE)
DRAINING = UNCLAIMED + LINE // 2  # for each worker, like UNCLAIMED

SCRATCH, SCRATCH_STEP, WATCH = (WORD * word for word in (Header.SCRATCH, Header.SCRATCH_STEP, Header.WATCH))
CHUNKS_PER_THREAD = 16
SPINS = 8192  # a few hundred microseconds at most


def launch(frame: int, task: int, iterations: int, grain: int, pool: int) -> int:
    threads = read(pool + THREADS)
    chunks = iterations // grain
    if chunks > threads * CHUNKS_PER_THREAD:
        chunks = threads * CHUNKS_PER_THREAD
    if threads < 2 or chunks < 2:
        fault: int = call(task, frame, frame, read(frame + SCRATCH), 0, iterations)
        return fault
    if not replace(pool + BUSY, 0, 1):
        # Another thread has the pool. This one works alone, and a worker stands aside to leave it a core.
        add(pool + OUTSIDERS, 1)
        own: int = call(task, frame, frame, read(frame + SCRATCH), 0, iterations)
        add(pool + OUTSIDERS, -1)
        return own
    write(pool + TASK, task)
    write(pool + FRAME, frame)
    write(pool + ITERATIONS, iterations)
    write(pool + CHUNKS, chunks)
    write(pool + FIRST_FAILED, chunks)
    write(pool + FAULT, 0)
    write(pool + DONE, 0)
    for owner in range(threads):
        write(pool + UNCLAIMED + LINE * owner, chunks * (owner + 1) // threads - chunks * owner // threads)
    has_team = read(pool + TEAM_OWNER) != 0 and read(pool + TEAM_OWNER) == call(read(pool + THIS_THREAD), 0, 0, 0, 0, 0)
    # OpenMP would end or start threads for a team of another size.
    if has_team and call(read(pool + TEAM_SIZE), 0, 0, 0, 0, 0) % 2**32 == threads:
        call(read(pool + TEAM_START), read(pool + JOIN), pool, threads, 0, 0)
    else:
        if read(pool + GET_CORE) != 0:
            write(pool + CALLER_CORE, call(read(pool + GET_CORE), 0, 0, 0, 0, 0) % (8 * CORE_SET_BYTES))
        add(pool + EPOCH, 1)
        if read(pool + SLEEPERS) > 0:
            call(read(pool + LOCK), pool + MUTEX, 0, 0, 0, 0)
            call(read(pool + UNLOCK), pool + MUTEX, 0, 0, 0, 0)
            call(read(pool + BROADCAST), pool + CONDITION, 0, 0, 0, 0)
        call(read(pool + LEAD), pool, 0, 0, 0, 0)
    earliest: int = read(pool + FAULT)
    write(pool + BUSY, 0)
    return earliest


def lead(pool: int, _1: int, _2: int, _3: int, _4: int) -> int:
    """The launching thread's part, which ends when every chunk is done."""
    call(read(pool + DRAIN), pool, 0, 0, 0, 0)
    watch = read(read(pool + FRAME) + WATCH)
    spins = stopped = 0
    while read(pool + DONE) < read(pool + CHUNKS):
        spins += 1
        if spins < SPINS:
            pause()
        else:
            call(read(pool + YIELD), 0, 0, 0, 0, 0)
            if watch != 0:  # only this thread can hear of Ctrl-C, and a worker's chunk may be endless
                stopped = call(read(watch), watch, 0, 0, 0, 0)
    if stopped != 0:  # the chunks may have ended without a poll of their own
        write(pool + FAULT, INTERRUPTED)
    return 0


def join(pool: int, _1: int, _2: int, _3: int, _4: int) -> int:
    """What each member of a team runs."""
    member = call(read(pool + TEAM_MEMBER), 0, 0, 0, 0, 0) % 2**32
    call(read(pool + (LEAD if member == 0 else DRAIN)), pool, member, 0, 0, 0)
    return 0


def drain(pool: int, worker: int, _2: int, _3: int, _4: int) -> int:
    # A worker that wakes late has the same number, and so the same scratch memory, as a member of the team.
    if not replace(pool + DRAINING + LINE * worker, 0, 1):
        return 0
    report = address_of(two_words())
    threads = read(pool + THREADS)
    for step in range(threads):
        owner = (worker + step) % threads
        unclaimed = pool + UNCLAIMED + LINE * owner
        left = read(unclaimed)
        while left > 0 and (worker == 0 or worker + read(pool + OUTSIDERS) < threads):
            if replace(unclaimed, left, left - 1):
                frame, chunks, iterations = read(pool + FRAME), read(pool + CHUNKS), read(pool + ITERATIONS)
                chunk = chunks * (owner + 1) // threads - left
                each, extra = iterations // chunks, iterations % chunks
                begin, end = chunk * each + chunk * extra // chunks, (chunk + 1) * each + (chunk + 1) * extra // chunks
                scratch = read(frame + SCRATCH) + worker * read(frame + SCRATCH_STEP)
                fault = 0
                if chunk < read(pool + FIRST_FAILED):
                    fault = call(read(pool + TASK), frame, report, scratch, begin, end)
                if fault != 0:
                    # The earliest chunk's fault is kept, so the error is the same on every run.
                    while not replace(pool + REPORTING, 0, 1):
                        pause()
                    if chunk < read(pool + FIRST_FAILED):
                        write(pool + FIRST_FAILED, chunk)
                        write(pool + FAULT, fault)
                        write(frame, read(report))
                        write(frame + WORD, read(report + WORD))
                    write(pool + REPORTING, 0)
                add(pool + DONE, 1)
            left = read(unclaimed)
    write(pool + DRAINING + LINE * worker, 0)
    return 0


def work(pool: int, worker: int, _2: int, _3: int, _4: int) -> int:
    while read(pool + STOPPED) == 0:
        epoch = read(pool + EPOCH)
        call(read(pool + DRAIN), pool, worker, 0, 0, 0)
        spins = 0 if worker + read(pool + OUTSIDERS) < read(pool + THREADS) else SPINS
        while spins < SPINS and read(pool + EPOCH) == epoch:
            spins += 1
            pause()
        crowding = read(pool + GET_CORE) != 0 and call(read(pool + GET_CORE), 0, 0, 0, 0, 0) == read(pool + CALLER_CORE)
        if spins == SPINS or crowding:
            call(read(pool + SLEEP), pool, epoch, 0, 0, 0)
    return 0


def sleep(pool: int, epoch: int, _2: int, _3: int, _4: int) -> int:
    # Linux often wakes a thread on its waker's core, and leaves the two to share it for milliseconds while other
    # cores idle. So a worker gives up the caller's core for as long as it sleeps.
    cores, core = address_of(core_set()), read(pool + CALLER_CORE)
    word, given_up, narrowed = cores + core // 64 * WORD, 0, 0
    if read(pool + GET_CORE) != 0 and call(read(pool + GET_AFFINITY), 0, CORE_SET_BYTES, cores, 0, 0) & 1 == 0:
        given_up = read(word) & 1 << core % 64
        narrowed = read(word) - given_up
        write(word, narrowed)
        call(read(pool + SET_AFFINITY), 0, CORE_SET_BYTES, cores, 0, 0)  # refused if that was its only core
    call(read(pool + LOCK), pool + MUTEX, 0, 0, 0, 0)
    add(pool + SLEEPERS, 1)
    while read(pool + EPOCH) == epoch and read(pool + STOPPED) == 0:
        call(read(pool + WAIT), pool + CONDITION, pool + MUTEX, 0, 0, 0)
    add(pool + SLEEPERS, -1)
    call(read(pool + UNLOCK), pool + MUTEX, 0, 0, 0, 0)
    if given_up != 0:
        call(read(pool + GET_AFFINITY), 0, CORE_SET_BYTES, cores, 0, 0)
        if read(word) == narrowed:  # or else someone has chosen other cores for this thread since
            write(word, narrowed | given_up)
            call(read(pool + SET_AFFINITY), 0, CORE_SET_BYTES, cores, 0, 0)
    return 0
