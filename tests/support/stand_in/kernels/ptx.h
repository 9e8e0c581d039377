/* What the C that is translated from PTX uses. Types have PTX's names. */
#include "../driver/thread.h"

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;
typedef _Bool pred;

#define INLINE static inline __attribute__((always_inline))
#define BITS(from, to, value) (((union { from in; to out; }){.in = (value)}).out)

/* The host's address for an access of 2^k bytes. The low bits of a misaligned one move to where they must fault. */
#define GLOBAL(address, k) ((char *)(((address) & untag) | (address) << (63 - k) << 1))
#define SHARED(address, k) (shared + ((u64)((u32)(address) >> k | (u32)(address) << (-k & 31)) << k))

#define BEGIN                       \
    char *const shared = t->shared; \
    const u64 untag = t->untag;     \
    u64 instructions = 0, read = 0, written = 0

/* A NaN loses to a number, and -0 is less than +0. */
#define LEAST(a, b) ((a) != (a) || (b) < (a) || ((a) == (b) && __builtin_signbit((f64)(b))) ? (b) : (a))
#define GREATEST(a, b) ((a) != (a) || (b) > (a) || ((a) == (b) && __builtin_signbit((f64)(a))) ? (b) : (a))

#define SATURATED(type, low, high, x) ((x) != (x) ? 0 : (x) <= (f64)(low) ? (low) : (x) >= (f64)(high) ? (high) : (type)(x))

/* Fields of bits, in words of `width` bits. */
INLINE u64 field_mask(u32 length) { return length < 64 ? (1ull << length) - 1 : ~0ull; }

INLINE u64 extract(u64 word, u32 start, u32 length, u32 width, int is_signed) {
    start &= 255, length &= 255;
    if (!length) return 0;
    u32 last = start + length < width ? start + length - 1 : width - 1;
    u64 mask = start < width ? field_mask(last + 1 - start) : 0;
    return (word >> (start & 63) & mask) | (is_signed && word >> last & 1 ? ~mask : 0);
}

INLINE u64 insert(u64 field, u64 word, u32 start, u32 length) {
    u64 mask = (start &= 255) < 64 ? field_mask(length & 255) << start : 0;
    return (word & ~mask) | (field << (start & 63) & mask);
}

INLINE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        u8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? (s8)byte >> 7 : byte) << 8 * i;
    }
    return result;
}

INLINE u64 reversed(u64 word, u32 width) {
    u64 result = 0;
    while (width--) result = result << 1 | (word & 1), word >>= 1;
    return result;
}

INLINE u16 to_bfloat(f32 x) {
    u32 bits = BITS(f32, u32, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* The lane that shfl reads, or -1 where that is out of range. */
enum { shfl_up, shfl_down, shfl_bfly, shfl_idx };
INLINE int source_lane(int mode, int lane, int b, int c) {
    int segment = c >> 8 & 31, first = lane & segment, limit = first | (c & 31 & ~segment);
    b &= 31;
    if (mode == shfl_up) return lane - b >= limit ? lane - b : -1;
    int source = mode == shfl_down ? lane + b : mode == shfl_bfly ? lane ^ b : first | (b & ~segment);
    return source <= limit ? source : -1;
}
