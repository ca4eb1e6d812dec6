/* What a translated kernel can use. Each kernel's C includes this, so it includes nothing slow to compile. */
#pragma once

typedef unsigned char U8;
typedef unsigned short U16;
typedef unsigned U32;
typedef unsigned long U64;
typedef signed char S8;
typedef short S16;
typedef int S32;
typedef long S64;
typedef float F32;
typedef double F64;
typedef long double Exact; /* holds every value of the types above */

typedef union {
    U8 u8; U16 u16; U32 u32; U64 u64;
    S8 s8; S16 s16; S32 s32; S64 s64;
    F32 f32; F64 f64;
} Register;

/* A coroutine with no stack: `run` goes on from `resume`, and returns when the thread has to wait or has ended. */
typedef struct {
    U32 resume, laneid, tid[3], ntid[3], ctaid[3], nctaid[3];
    const U8 *parameters;
    U8 *frame;                  /* local memory, and the parameters of calls */
    Register given[16], got[4]; /* what it brings to a collective instruction, and what it leaves with */
} Thread;

typedef struct { const void *start; U64 size; } Span;

typedef struct {
    const char *name;
    void (*run)(Thread *, Register *);
    U32 registers, frame_bytes, most_threads;
    U32 static_shared_bytes, dynamic_shared_start;
    U32 swaps; /* whether it has `atom.cas` */
    U32 parameter_count, constant_count;
    const U32 (*parameters)[2]; /* the offset and size of each */
    const Span *constants;      /* the module's tables */
    const char *text;
} Kernel;

enum { FIRST_SHARED = 1024 }; /* the address of a block's first byte, so that a null pointer is stray */
#define SHARED_WINDOW (0x5AUL << 56) /* where the other spaces lie among generic addresses */
#define LOCAL_WINDOW (0x5BUL << 56)

enum Use { READ, WRITE, ATOMIC, SWAP, READ_ONLY }; /* the last is `ld.global.nc` */
enum Rounding { RN, RZ, RM, RP };
enum Format { HALF, BFLOAT, SINGLE, DOUBLE, TF32, SIGNED_BYTE, UNSIGNED_BYTE };
enum Operation { ADD, SUB, MUL, FMA, DIV, SQRT };
enum Collective {
    BARRIER, ALIGNED_BARRIER, WARP_BARRIER, VOTE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX, LDMATRIX, MMA
};

#ifdef __cplusplus
extern "C" {
#endif
/* Each checks an access, and gives the place in the host's memory. `line` is of the PTX. */
void *ptx_global(U64 address, U32 size, enum Use, U32 line);
void *ptx_shared(U64 address, U32 size, enum Use, U32 line);
void *ptx_local(U64 address, U32 size, enum Use, U32 line);
void *ptx_generic(U64 address, U32 size, enum Use, U32 line);
void ptx_aligned(U64 address, U32 size, U32 line);
void ptx_copy_async(U64 target, U64 source, U32 size, U32 source_size, U32 line);
void ptx_commit_group(void);
void ptx_wait_group(U32 pending);

void ptx_meet(enum Collective, U32 members, U32 line);
void ptx_trap(U32 line), ptx_assertfail(const char *message, U32 line);

F32 ptx_add(F32, F32), ptx_sub(F32, F32), ptx_mul(F32, F32), ptx_fma(F32, F32, F32); /* to nearest */
F32 ptx_rounded_f32(enum Operation, enum Rounding, F32, F32, F32);
F64 ptx_rounded_f64(enum Operation, enum Rounding, F64, F64, F64);
F32 ptx_canonical(F32), ptx_flush(F32);
F64 ptx_saturate(F64), ptx_whole(F64, enum Rounding), ptx_extreme(F64, F64, int is_max, int keeps_nan);
F64 ptx_ex2(F64), ptx_lg2(F64), ptx_sin(F64), ptx_cos(F64), ptx_tanh(F64), ptx_rsqrt(F64);
F32 ptx_widen(U32 bits, enum Format);
U64 ptx_narrow(Exact, enum Format, enum Rounding);
U64 ptx_to_integer(F64 whole, int bits, int is_signed, int from_double);
U64 ptx_bfe(U64 a, U32 position, U32 length, U32 bits, int is_signed);
U64 ptx_bfi(U64 a, U64 b, U32 position, U32 length, U32 bits);
U64 ptx_brev(U64, U32 bits);
U32 ptx_prmt(U32 a, U32 b, U32 selectors), ptx_lop3(U32 a, U32 b, U32 c, U32 table);
U32 ptx_popc(U64), ptx_bit_length(U64);
#ifdef __cplusplus
}
#endif
