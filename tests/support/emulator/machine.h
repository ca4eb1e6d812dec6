// What the driver asks of the machine.
#pragma once
#include <string>
#include <vector>

#include "kernel.h"

struct Grid {
    const Kernel *kernel;
    U32 blocks[3], threads[3], dynamic_shared_bytes;
    std::vector<U8> parameters;
};

struct Fault {
    enum Kind { NONE, STRAY, MISALIGNED, TRAP, ASSERTION, UNDEFINED } kind = NONE;

    std::string message;
};

// Runs the blocks one after another, up to the first fault. `memory` is all the global memory that they may use.
Fault execute(const Grid &, const std::vector<Span> &memory);
