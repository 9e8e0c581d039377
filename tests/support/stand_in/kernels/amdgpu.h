/* AMD's intrinsics, for wavefronts of 64. Each takes first a number for the place where it is called. */
#include <string.h>

#include "../driver/thread.h"

static Thread *t; /* the one that is running, so it is set again after every wait */
_Alignas(64) char shared_memory[68 << 10]; /* all that a GPU has, and the driver's margin */

static const Exchange *exchange(int site, uint64_t value) {
    Thread *self = t;
    const Exchange *all = t->exchange(site, value);
    t = self;
    return all;
}

void amdgcn_s_barrier(int site) {
    Thread *self = t;
    t->barrier(site);
    t = self;
}

void amdgcn_wave_barrier(int site) { exchange(site, 0); }
void amdgcn_sched_barrier() {}
void amdgcn_sched_group_barrier() {}
void amdgcn_s_setprio() {}
void amdgcn_s_waitcnt() {}

#define AXIS(axis, i)                                           \
    int amdgcn_workitem_id_##axis() { return t->tid[i]; }      \
    int amdgcn_workgroup_id_##axis() { return t->ctaid[i]; }
AXIS(x, 0) AXIS(y, 1) AXIS(z, 2)

static uint64_t lanes_below() { return (1ull << t->laneid) - 1; }
int amdgcn_mbcnt_lo(int site, uint32_t mask, int sum) { return sum + __builtin_popcountll(mask & lanes_below()); }
int amdgcn_mbcnt_hi(int site, uint32_t mask, int sum) { return sum + __builtin_popcountll(mask & lanes_below() >> 32); }

/* Approximations are computed exactly. */
#define MATHS(suffix, T)                                                                    \
    T amdgcn_rcp_##suffix(int site, T x) { return 1 / x; }                                  \
    T amdgcn_sqrt_##suffix(int site, T x) { return __builtin_sqrt(x); }                     \
    T amdgcn_rsq_##suffix(int site, T x) { return 1 / __builtin_sqrt(x); }                  \
    T amdgcn_exp2_##suffix(int site, T x) { return __builtin_exp2(x); }                     \
    T amdgcn_log_##suffix(int site, T x) { return __builtin_log2(x); }
MATHS(f32, float) MATHS(f64, double)

/* The lane that a DPP control reads, or -1. A row has 16 lanes. */
static int dpp_source(int control, int lane) {
    int row = lane & 48, place = lane & 15, by = control & 15;
    switch (control) {
        case 0 ... 0xff: return (lane & 60) | (control >> 2 * (lane & 3) & 3);
        case 0x101 ... 0x10f: return place + by < 16 ? lane + by : -1;
        case 0x111 ... 0x11f: return place >= by ? lane - by : -1;
        case 0x121 ... 0x12f: return row | ((place - by) & 15);
        case 0x140: return lane ^ 15;
        case 0x141: return lane ^ 7;
        case 0x142: return row - 1;
        case 0x143: return lane >= 32 ? 31 : -1;
    }
    t->trap();
}

#define BITS(from, to, value) (((union { uint64_t all; from in; to out; }){.in = (value)}).out)
#define SHARE(T, value) exchange(site, BITS(T, uint64_t, value))
#define LANE(T, all, lane) BITS(uint64_t, T, (all)->values[lane])

#define LANES(suffix, T)                                                                                     \
    T amdgcn_readlane_##suffix(int site, T x, int lane) { return LANE(T, SHARE(T, x), lane & 63); }          \
    T amdgcn_readfirstlane_##suffix(int site, T x) {                                                         \
        const Exchange *all = SHARE(T, x);                                                                   \
        return LANE(T, all, __builtin_ctzll(all->active));                                                   \
    }                                                                                                        \
    T amdgcn_update_dpp_##suffix(int site, T old, T x, int control, int rows, int banks, char zero) {        \
        const Exchange *all = SHARE(T, x);                                                                   \
        int source = dpp_source(control, t->laneid);                                                         \
        if (!(rows >> t->laneid / 16 & banks >> t->laneid / 4 % 4 & 1)) return old;                          \
        return source >= 0 && all->active >> source & 1 ? LANE(T, all, source) : zero & 1 ? 0 : old;         \
    }
LANES(i8, int8_t) LANES(i16, int16_t) LANES(i32, int32_t) LANES(i64, int64_t) LANES(f32, float) LANES(f64, double)

int amdgcn_ds_bpermute(int site, int byte, int x) {
    const Exchange *all = SHARE(int, x);
    return all->active >> (byte >> 2 & 63) & 1 ? LANE(int, all, byte >> 2 & 63) : 0;
}

uint64_t amdgcn_ballot_i64(int site, char condition) {
    const Exchange *all = exchange(site, condition & 1);
    uint64_t result = 0;
    for (int lane = 0; lane < 64; lane++) result |= (uint64_t)(all->values[lane] == 1) << lane;
    return result;
}

/* A 16x4 by 4x16 product. Lane 16k + i holds A[i][k] and B[k][i], and four rows of column i of the sum. */
#define MFMA(suffix, T, multiply_add, row)                                                        \
    typedef T four_##suffix __attribute__((vector_size(4 * sizeof(T))));                          \
    four_##suffix amdgcn_mfma_##suffix##_16x16x4##suffix(int site, T a, T b, four_##suffix sum) { \
        int group = t->laneid / 16, column = t->laneid % 16;                                      \
        T right[4];                                                                               \
        const Exchange *all = SHARE(T, b);                                                        \
        for (int k = 0; k < 4; k++) right[k] = LANE(T, all, 16 * k + column);                     \
        all = SHARE(T, a);                                                                        \
        for (int i = 0; i < 4; i++)                                                               \
            for (int k = 0; k < 4; k++) sum[i] = multiply_add(LANE(T, all, 16 * k + (row)), right[k], sum[i]); \
        return sum;                                                                               \
    }
MFMA(f32, float, __builtin_fmaf, 4 * group + i) MFMA(f64, double, __builtin_fma, 4 * i + group)

/* A buffer's pointer is a place in `buffers`, above a 32-bit offset. Beyond its size, loads give 0 and stores are lost. */
static struct { char *base; uint32_t size; } buffers[1 << 16];
static uint16_t newest;

uint64_t amdgcn_make_buffer_rsrc(int site, char *base, short stride, uint32_t size) {
    uint16_t place = newest;
    for (int tries = 0; buffers[place].base != base || buffers[place].size != size; place--)
        if (++tries == 64) {
            place = ++newest, buffers[place].base = base, buffers[place].size = size;
            break;
        }
    return (uint64_t)place << 40 | 1ull << 39;
}

char *buffer_address(uint64_t pointer, uint64_t size, int stores) {
    static char loaded[1024], lost[1024];
    static const char zeros[1024];
    char *base = buffers[pointer >> 40 & 0xffff].base;
    uint64_t offset = (uint32_t)pointer, end = buffers[pointer >> 40 & 0xffff].size;
    if (offset >= end) return stores ? lost : (char *)zeros;
    if (offset + size <= end || stores) return base + offset;
    return memcpy(memset(loaded, 0, size), base + offset, end - offset);
}

/* For a gather or a scatter. */
_Alignas(64) uint64_t buffer_pointers[256];
void buffer_addresses(int count, uint64_t size, int stores) {
    for (int i = 0; i < count; i++) buffer_pointers[i] = (uint64_t)buffer_address(buffer_pointers[i], size, stores);
}
