// Runs a grid, and checks each thing that a thread does.
//
// Races are found from the order that barriers impose, not from the order in which threads happen to run. A clock ticks
// at each barrier, and each cell of memory remembers when, and by whom, it was last written and read.
#include "machine.h"

#include <algorithm>
#include <csetjmp>
#include <cstdarg>
#include <cstdlib>
#include <cstring>

namespace {

constexpr U32 WARP = 32, ALL_LANES = ~0u;
constexpr U64 MOST_CELLS = 1 << 23;  // a larger buffer is checked for bounds and alignment alone

struct Access {
    U64 thread : 10, use : 2, in_flight : 1, time : 51;  // at time 0 there was none
};

struct Cell {
    Access write, reads[2];
};

struct Region {
    U64 start, size;
    Cell *cells = nullptr;
    U32 cell_shift = 64;  // a cell is as large as the smallest access so far
};

struct AsyncCopy {
    U32 target, size, group;
    U8 bytes[16];
};

struct Lane : Thread {
    U32 number, members, line, groups;
    Collective awaited;
    bool is_waiting;
    Register *registers;
    U64 met[WARP];  // it sees what each lane of its warp did before this time
    std::vector<AsyncCopy> copies;
};

struct Warp {
    U32 live, waiting;
};

const Kernel *kernel;
std::vector<Region> regions;
Region shared;
std::vector<U8> shared_bytes;
std::vector<Lane> lanes;
std::vector<Warp> warps;
std::vector<Lane *> ready;
Lane *current;
U32 live_threads, at_barrier;
U64 now, block_began, last_barrier;
Fault fault;
jmp_buf on_fault;

[[noreturn, gnu::format(printf, 3, 4)]] void fail(Fault::Kind kind, U32 line, const char *format, ...) {
    char problem[300], message[800];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    const char *text = kernel->text;
    for (U32 n = 1; n < line; n++) text = strchr(text, '\n') + 1;
    text += strspn(text, " \t");
    snprintf(message, sizeof message, "%s\n  in thread %u of block %u of %.100s\n  at line %u: %.*s", problem,
             current->number, current->ctaid[0], kernel->name, line, int(strcspn(text, "\n")), text);
    fault.kind = kind, fault.message = message;
    longjmp(on_fault, 1);
}

// Memory

inline bool is_seen(Access earlier, bool is_shared) {
    if (earlier.time < block_began) return is_shared || !earlier.time;  // each block has shared memory of its own
    if (earlier.time < last_barrier || earlier.thread == current->number) return true;
    return earlier.thread / WARP == current->number / WARP && earlier.time < current->met[earlier.thread % WARP];
}

[[noreturn]] void race(Access earlier, Use use, bool is_shared, U64 offset, U32 line) {
    static const char *does[] = {"reads", "writes", "updates", "updates"},
                      *did[] = {"read", "wrote", "updated", "updated"};
    fail(Fault::UNDEFINED, line, "a race: it %s byte %lu of %s, which thread %u%s %s with no barrier between",
         does[use], offset, is_shared ? "shared memory" : "a global buffer", U32(earlier.thread),
         earlier.time < block_began ? " of another block" : "", did[earlier.use]);
}

void split_cells(Region &region, U32 shift) {
    U64 count = (region.size >> shift) + 4;
    Cell *finer = count <= MOST_CELLS ? (Cell *)calloc(count, sizeof(Cell)) : nullptr;
    for (U64 n = 0; finer && region.cells && n < count; n++) {
        const Cell &coarse = region.cells[n >> (region.cell_shift - shift)];
        if (coarse.write.time || coarse.reads[0].time) finer[n] = coarse;
    }
    free(region.cells);
    region.cells = finer, region.cell_shift = shift;
}

inline Cell *cell_at(Region &region, U64 address) {
    return region.cells + ((address >> region.cell_shift) - (region.start >> region.cell_shift));
}

template <bool is_shared> inline void note(Region &region, U64 address, U32 size, Use use, U32 line) {
    if (U32 shift = __builtin_ctz(size); shift < region.cell_shift) split_cells(region, shift);
    if (!region.cells) return;
    const Access mine{current->number, U64(use), 0, now};
    const U64 offset = address - region.start;
    for (Cell *cell = cell_at(region, address), *end = cell + (size >> region.cell_shift); cell < end; cell++) {
        auto &[write, reads] = *cell;
        if (is_shared && write.time >= block_began && write.in_flight)
            fail(Fault::UNDEFINED, line, "a missing wait: thread %u is still copying to byte %lu of shared memory",
                 U32(write.thread), offset);
        if (is_shared && write.time < block_began && use != WRITE)
            fail(Fault::UNDEFINED, line, "byte %lu of shared memory is uninitialised", offset);
        // A plain read may race with a compare-and-swap: it is the first guess of a loop, or a look at a flag.
        bool write_is_seen = is_seen(write, is_shared);
        bool commutes = use >= ATOMIC ? write.use >= ATOMIC : use == READ && write.use == SWAP;
        if (!write_is_seen && !commutes) race(write, use, is_shared, offset, line);
        if (use == READ) {
            // Of readers that have not met, two are kept: from different warps, if there are such.
            if (is_seen(reads[0], is_shared))
                reads[0] = mine;
            else if (reads[0].thread / WARP == reads[1].thread / WARP || is_seen(reads[1], is_shared))
                reads[1] = mine;
            continue;
        }
        for (Access read : reads)
            if (use != SWAP && !is_seen(read, is_shared)) race(read, use, is_shared, offset, line);
        if (write_is_seen) write = mine;
    }
}

inline void check_alignment(U64 address, U32 size, U32 line) {
    if (address & (size - 1)) fail(Fault::MISALIGNED, line, "a misaligned access of %u bytes at %#lx", size, address);
}

inline bool holds(U64 start, U64 size, U64 address, U32 count) {
    return address - start < size && address - start + count <= size;
}

Region &region_of(U64 address, U32 size, U32 line) {
    for (Region &region : regions)
        if (holds(region.start, region.size, address, size)) return region;
    // An atomic update of a smaller element swaps the whole word that holds it.
    for (Region &region : regions)
        if (kernel->swaps && size == 4 && address - region.start < region.size) return region;
    for (Region &region : regions)
        if (holds(region.start - 4096, region.size + 8192, address, size))
            fail(Fault::STRAY, line, "a stray access of %u bytes, at byte %ld of a buffer of %lu", size,
                 S64(address - region.start), region.size);
    fail(Fault::STRAY, line, "a stray access at %#lx, which is in no live buffer that the kernel was given", address);
}

// Collective instructions

template <class Visit> void for_lanes(Lane *warp, U32 mask, Visit visit) {
    for (; mask; mask &= mask - 1) visit(warp[__builtin_ctz(mask)]);
}

void warp_barrier(Lane *warp, U32 members) {
    U64 met[WARP] = {};
    for_lanes(warp, members, [&](Lane &lane) {
        for (U32 n = 0; members != ALL_LANES && n < WARP; n++) met[n] = std::max(met[n], lane.met[n]);
        met[lane.laneid] = now + 1;
    });
    now++;
    for_lanes(warp, members, [&](Lane &lane) { memcpy(lane.met, met, sizeof met); });
}

// Given a predicate, each gets the lanes where it is true, and the lanes that voted.
void vote(Lane *warp, U32 members) {
    U32 ballot = 0;
    for_lanes(warp, members, [&](Lane &lane) { ballot |= U32(lane.given[0].u8) << lane.laneid; });
    for_lanes(warp, members, [&](Lane &lane) { lane.got[0].u32 = ballot, lane.got[1].u32 = members; });
}

// Given the operands a, b and c, each gets d and p.
void shuffle(Lane *warp, U32 members, Collective mode) {
    for_lanes(warp, members, [&](Lane &lane) {
        int own = lane.laneid, b = lane.given[1].u32 & 31, clamp = lane.given[2].u32 & 31,
            segment = lane.given[2].u32 >> 8 & 31;
        int first = own & segment, bound = first | (clamp & ~segment);
        int source = mode == SHUFFLE_UP     ? own - b
                     : mode == SHUFFLE_DOWN ? own + b
                     : mode == SHUFFLE_BFLY ? own ^ b
                                            : first | (b & ~segment);
        bool in_range = mode == SHUFFLE_UP ? source >= bound : source <= bound;
        if (!in_range) source = own;
        if (!(members >> source & 1)) {
            current = &lane;
            fail(Fault::UNDEFINED, lane.line, "a bad mask: it reads lane %d, but only lanes %#x take part", source,
                 members);
        }
        lane.got[0].u32 = warp[source].given[0].u32, lane.got[1].u8 = in_range;
    });
}

// Given a row's address, the number of matrices and whether to transpose them.
void ldmatrix(Lane *warp) {
    bool transposed = warp->given[2].u32;
    for (U32 matrix = 0; matrix < warp->given[1].u32; matrix++) {
        const U16 *rows[8];
        for (U32 row = 0; row < 8; row++) {
            current = &warp[8 * matrix + row];
            rows[row] = (const U16 *)ptx_shared(current->given[0].u64, 16, READ, current->line);
        }
        for (U32 lane = 0; lane < WARP; lane++) {
            auto element = [&](U32 column) -> U32 {
                return transposed ? rows[column][lane / 4] : rows[lane / 4][column];
            };
            warp[lane].got[matrix].u32 = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
    }
}

F64 element_of(U32 word, U32 n, Format format) {
    if (format == SIGNED_BYTE) return S8(word >> 8 * n);
    return format == UNSIGNED_BYTE ? F64(U8(word >> 8 * n))
                                   : ptx_widen(format == TF32 ? word : U16(word >> 16 * n), format);
}

// Given the fragments of A from 0, of B from 4 and of C from 6, and from 10 on m, k and the formats of A and B.
// A lane's group is its row of A and C and its column of B. The four lanes of a group hold neighbouring registers.
void mma(Lane *warp) {
    U32 m = warp->given[10].u32, k = warp->given[11].u32;
    Format a_format = Format(warp->given[12].u32), b_format = Format(warp->given[13].u32);
    bool is_integer = a_format >= SIGNED_BYTE;
    U32 packed = is_integer ? 4 : a_format == TF32 ? 1 : 2, halves = m / 8, steps = k / (4 * packed);
    F64 a[16][32], b[8][32];
    for (U32 lane = 0; lane < WARP; lane++)
        for (U32 step = 0; step < steps; step++)
            for (U32 n = 0; n < packed; n++) {
                U32 group = lane / 4, depth = (4 * step + lane % 4) * packed + n;
                for (U32 half = 0; half < halves; half++)
                    a[group + 8 * half][depth] = element_of(warp[lane].given[halves * step + half].u32, n, a_format);
                b[group][depth] = element_of(warp[lane].given[4 + step].u32, n, b_format);
            }
    for (U32 lane = 0; lane < WARP; lane++)
        for (U32 n = 0; n < 2 * halves; n++) {
            Register c = warp[lane].given[6 + n], &d = warp[lane].got[n];
            F64 sum = is_integer ? F64(c.s32) : c.f32;
            for (U32 depth = 0; depth < k; depth++)
                sum += a[lane / 4 + 8 * (n / 2)][depth] * b[lane % 4 * 2 + n % 2][depth];
            if (is_integer)
                d.u32 = S64(sum);
            else
                d.f32 = ptx_canonical(sum);
        }
}

// Scheduling

void wake(Lane &lane) {
    lane.is_waiting = false;
    ready.push_back(&lane);
}

// Threads that have ended are not waited for, here or at a barrier.
void finish_if_all_came(Lane &one) {
    Warp &state = warps[one.number / WARP];
    Lane *warp = &one - one.laneid;
    U32 members = one.members & state.live;
    if (members & ~state.waiting) return;
    bool is_aligned = one.awaited >= LDMATRIX, all_came = true;
    for_lanes(warp, members, [&](Lane &lane) {
        all_came &=
            lane.awaited == one.awaited && lane.members == one.members && (!is_aligned || lane.line == one.line);
    });
    if (!all_came) return;
    if (is_aligned && members != ALL_LANES)
        fail(Fault::UNDEFINED, one.line, "it needs a whole warp, but has lanes %#x", members);
    switch (one.awaited) {
        case WARP_BARRIER:
            warp_barrier(warp, members);
            break;
        case VOTE:
            vote(warp, members);
            break;
        case LDMATRIX:
            ldmatrix(warp);
            break;
        case MMA:
            mma(warp);
            break;
        default:
            shuffle(warp, members, one.awaited);
    }
    state.waiting &= ~members;
    for_lanes(warp, members, wake);
}

// Given a predicate, each gets the number of threads where it is true, and the number that came.
void finish_barrier() {
    U32 count = 0;
    const Lane *first = nullptr;
    for (Lane &lane : lanes) {
        if (!lane.is_waiting) continue;
        if (!first) first = &lane;
        if (lane.line != first->line && (lane.awaited == ALIGNED_BARRIER || first->awaited == ALIGNED_BARRIER)) {
            current = &lane;
            fail(Fault::UNDEFINED, lane.line, "a divergent barrier: thread %u is at line %u", first->number,
                 first->line);
        }
        count += lane.given[0].u8;
    }
    for (Lane &lane : lanes)
        if (lane.is_waiting) lane.got[0].u32 = count, lane.got[1].u32 = at_barrier, wake(lane);
    at_barrier = 0, last_barrier = ++now;
}

// The last thread runs first, and so does the last block: the simulator goes the other way.
void run_block() {
    block_began = last_barrier = ++now;
    live_threads = lanes.size(), at_barrier = 0;
    for (Lane &lane : lanes) {
        lane.resume = lane.groups = 0, lane.copies.clear();
        warps[lane.number / WARP].live |= 1u << lane.laneid;
        wake(lane);
    }
    while (!ready.empty()) {
        Lane &lane = *(current = ready.back());
        Warp &warp = warps[lane.number / WARP];
        ready.pop_back();
        kernel->run(&lane, lane.registers);
        if (!lane.is_waiting) {
            live_threads--, warp.live &= ~(1u << lane.laneid);
            for_lanes(&lane - lane.laneid, warp.waiting, [](Lane &other) {
                if (other.is_waiting) finish_if_all_came(other);
            });
        } else if (lane.awaited <= ALIGNED_BARRIER) {
            at_barrier++;
        } else {
            warp.waiting |= 1u << lane.laneid;
            finish_if_all_came(lane);
        }
        if (at_barrier && at_barrier == live_threads) finish_barrier();
    }
    for (Lane &lane : lanes)
        if (current = &lane; lane.is_waiting && lane.awaited > ALIGNED_BARRIER)
            fail(Fault::UNDEFINED, lane.line, "deadlock: lanes %#x never all come here with this mask", lane.members);
}

void place(U32 *coordinates, U64 number, const U32 *extents) {
    for (int axis = 0; axis < 3; number /= extents[axis++]) coordinates[axis] = number % extents[axis];
}

}  // namespace

void ptx_aligned(U64 address, U32 size, U32 line) { check_alignment(address, size, line); }

void *ptx_global(U64 address, U32 size, Use use, U32 line) {
    check_alignment(address, size, line);
    Region &region = region_of(address, size, line);
    note<false>(region, address, size, use == READ_ONLY ? READ : use, line);
    for (U32 at = 0; use == READ_ONLY && region.cells && at < size; at += 1 << region.cell_shift)
        if (cell_at(region, address + at)->write.time)
            fail(Fault::UNDEFINED, line, "a stale read: the read-only cache need not show what this launch wrote");
    return (void *)address;
}

void *ptx_shared(U64 address, U32 size, Use use, U32 line) {
    address = U32(address);
    check_alignment(address, size, line);
    if (!holds(shared.start, shared.size, address, size))
        fail(Fault::STRAY, line, "a stray access at byte %ld of %lu of shared memory", S64(address - shared.start),
             shared.size);
    note<true>(shared, address, size, use, line);
    return &shared_bytes[address - shared.start];
}

void *ptx_local(U64 address, U32 size, Use, U32 line) {
    check_alignment(address, size, line);
    if (!holds(0, kernel->frame_bytes, address, size)) fail(Fault::STRAY, line, "a stray access to local memory");
    return current->frame + address;
}

void *ptx_generic(U64 address, U32 size, Use use, U32 line) {
    U64 offset = U32(address), window = address - offset;
    if (window == SHARED_WINDOW) return ptx_shared(offset, size, use, line);
    return window == LOCAL_WINDOW ? ptx_local(offset, size, use, line) : ptx_global(address, size, use, line);
}

// The bytes arrive as late as they may: when their thread waits for them.
void ptx_copy_async(U64 target, U64 source, U32 size, U32 source_size, U32 line) {
    if (source_size > size) fail(Fault::UNDEFINED, line, "it reads %u bytes for a copy of %u", source_size, size);
    AsyncCopy copy{U32(target), size, current->groups, {}};
    if (source_size) check_alignment(source, size, line);
    U32 piece = source_size & -source_size;
    for (U32 at = 0; at < source_size; at += piece)
        memcpy(copy.bytes + at, ptx_global(source + at, piece, READ, line), piece);
    ptx_shared(target, size, WRITE, line);
    for (U32 at = 0; at < size; at += 1 << shared.cell_shift) cell_at(shared, copy.target + at)->write.in_flight = 1;
    current->copies.push_back(copy);
}

void ptx_commit_group() { current->groups++; }

void ptx_wait_group(U32 pending) {
    auto &copies = current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + pending < current->groups; ++copy) {
        memcpy(&shared_bytes[copy->target - shared.start], copy->bytes, copy->size);
        for (U32 at = 0; at < copy->size; at += 1 << shared.cell_shift)
            cell_at(shared, copy->target + at)->write = {current->number, WRITE, 0, now};
    }
    copies.erase(copies.begin(), copy);
}

void ptx_meet(Collective collective, U32 members, U32 line) {
    if (!(members >> current->laneid & 1))
        fail(Fault::UNDEFINED, line, "a bad mask: %#x lacks the thread's own lane", members);
    current->is_waiting = true, current->awaited = collective, current->members = members, current->line = line;
}

void ptx_trap(U32 line) { fail(Fault::TRAP, line, "a trap"); }

void ptx_assertfail(const char *message, U32 line) { fail(Fault::ASSERTION, line, "an assertion failed: %s", message); }

Fault execute(const Grid &grid, const std::vector<Span> &memory) {
    kernel = grid.kernel, fault = {}, now = 0;
    regions.clear(), ready.clear();
    for (Span span : memory) regions.push_back({U64(span.start), span.size});
    for (U32 n = 0; n < kernel->constant_count; n++)
        regions.push_back({U64(kernel->constants[n].start), kernel->constants[n].size});
    U32 dynamic = grid.dynamic_shared_bytes;
    shared = {FIRST_SHARED, dynamic ? kernel->dynamic_shared_start + dynamic : kernel->static_shared_bytes};
    shared_bytes.resize(shared.size);

    U32 count = grid.threads[0] * grid.threads[1] * grid.threads[2];
    std::vector<Register> registers(U64(count) * kernel->registers, Register{.u64 = 0xDEADDEADDEADDEAD});
    std::vector<U8> frames(U64(count) * kernel->frame_bytes, 0xFF);
    lanes.assign(count, Lane{}), warps.assign((count + WARP - 1) / WARP, Warp{});
    for (U32 n = 0; n < count; n++) {
        Lane &lane = lanes[n];
        lane.number = n, lane.laneid = n % WARP, lane.parameters = grid.parameters.data();
        lane.registers = registers.data() + U64(n) * kernel->registers,
        lane.frame = frames.data() + U64(n) * kernel->frame_bytes;
        place(lane.tid, n, grid.threads);
        std::copy_n(grid.threads, 3, lane.ntid), std::copy_n(grid.blocks, 3, lane.nctaid);
    }
    if (!setjmp(on_fault))
        for (U64 block = U64(grid.blocks[0]) * grid.blocks[1] * grid.blocks[2]; block--;) {
            U32 coordinates[3];
            place(coordinates, block, grid.blocks);
            for (Lane &lane : lanes) std::copy_n(coordinates, 3, lane.ctaid);
            run_block();
        }
    for (Region &region : regions) free(region.cells);
    free(shared.cells);
    return fault;
}
