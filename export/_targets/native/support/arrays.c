/* Copies between the caller's arrays, of any alignment, order and precision, and the packed ones that kernels use. */

typedef struct {
    int64_t count;
    ptrdiff_t to, from; /* strides in bytes */
} axis;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

#define COPY_LINE(TO, FROM, to_stride, from_stride)                     \
    do {                                                                \
        for (int64_t i = 0; i < line.count; i++) {                      \
            FROM given;                                                 \
            memcpy(&given, from + i * (from_stride), sizeof given);     \
            TO converted = (TO)given;                                   \
            memcpy(to + i * (to_stride), &converted, sizeof converted); \
        }                                                               \
    } while (0)

/* Types differ only as float and double. The loops with constant strides become vector code. */
static void copy_line(char *restrict to, dtype to_type, const char *restrict from, dtype from_type, axis line)
{
    int width = dtype_bytes[to_type];
    bool dense = line.to == width && line.from == dtype_bytes[from_type];
    if (to_type == from_type && dense) memcpy(to, from, line.count * width);
    else if (to_type == from_type && width == 1) COPY_LINE(uint8_t, uint8_t, line.to, line.from);
    else if (to_type == from_type && width == 2) COPY_LINE(uint16_t, uint16_t, line.to, line.from);
    else if (to_type == from_type && width == 4) COPY_LINE(uint32_t, uint32_t, line.to, line.from);
    else if (to_type == from_type) COPY_LINE(uint64_t, uint64_t, line.to, line.from);
    else if (to_type == F32 && dense) COPY_LINE(float, double, 4, 8);
    else if (to_type == F32) COPY_LINE(float, double, line.to, line.from);
    else if (dense) COPY_LINE(double, float, 8, 4);
    else COPY_LINE(double, float, line.to, line.from);
}

#if defined(__x86_64__)
#include <emmintrin.h>

static inline __m128 load_four(const char *from, dtype type)
{
    if (type == F32) return _mm_castsi128_ps(_mm_loadu_si128((const void *)from));
    __m128d low = _mm_castsi128_pd(_mm_loadu_si128((const void *)from));
    __m128d high = _mm_castsi128_pd(_mm_loadu_si128((const void *)(from + 16)));
    return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
}

static inline void store_four(char *to, dtype type, __m128 four)
{
    if (type == F32) {
        _mm_storeu_si128((void *)to, _mm_castps_si128(four));
    } else {
        _mm_storeu_si128((void *)to, _mm_castpd_si128(_mm_cvtps_pd(four)));
        _mm_storeu_si128((void *)(to + 16), _mm_castpd_si128(_mm_cvtps_pd(_mm_movehl_ps(four, four))));
    }
}

SPECIALISED void transpose_block(char *to, dtype to_type, ptrdiff_t to_stride, const char *from, dtype from_type,
                                 ptrdiff_t from_stride)
{
    __m128 a = load_four(from, from_type), b = load_four(from + from_stride, from_type);
    __m128 c = load_four(from + 2 * from_stride, from_type), d = load_four(from + 3 * from_stride, from_type);
    _MM_TRANSPOSE4_PS(a, b, c, d);
    store_four(to, to_type, a);
    store_four(to + to_stride, to_type, b);
    store_four(to + 2 * to_stride, to_type, c);
    store_four(to + 3 * to_stride, to_type, d);
}

/* In blocks of four by four, a cache line of `along` at a time. A last block overlaps the one before it. */
SPECIALISED void transpose_blocks(char *to, dtype to_type, const char *from, dtype from_type, axis along, axis across)
{
    int width = along.count < 16 ? 4 : 16;
    for (int64_t next_i = 0; next_i < along.count; next_i += width) {
        for (int64_t next_j = 0; next_j < across.count; next_j += 4) {
            int64_t i = least(next_i, along.count - width), j = least(next_j, across.count - 4);
            const char *source = from + i * along.from + j * across.from;
            char *target = to + i * along.to + j * across.to;
            for (int k = 0; k < width; k += 4, source += 4 * dtype_bytes[from_type], target += 4 * along.to)
                transpose_block(target, to_type, along.to, source, from_type, across.from);
        }
    }
}

/* x(point, feature) around a float32 network: `along` is dense in `from`, and `across` in `to`. Returns false for any
   other kind of copy. */
static bool transpose(char *to, dtype to_type, const char *from, dtype from_type, axis along, axis across)
{
    if ((to_type != F32 && from_type != F32) || along.count < 4 || across.count < 4) return false;
    if (along.from != dtype_bytes[from_type] || across.to != dtype_bytes[to_type]) return false;
    if (to_type == from_type) transpose_blocks(to, F32, from, F32, along, across);
    else if (to_type == F32) transpose_blocks(to, F32, from, F64, along, across);
    else transpose_blocks(to, F64, from, F32, along, across);
    return true;
}
#else
#define transpose(...) false
#endif

static void copy_axes(char *to, dtype to_type, const char *from, dtype from_type, const axis *axes, int rank)
{
    if (rank == 1) {
        copy_line(to, to_type, from, from_type, axes[0]);
    } else if (rank > 2 || !(transpose(to, to_type, from, from_type, axes[0], axes[1]) ||
                             transpose(to, to_type, from, from_type, axes[1], axes[0]))) {
        for (int64_t i = 0; i < axes->count; i++)
            copy_axes(to + i * axes->to, to_type, from + i * axes->from, from_type, axes + 1, rank - 1);
    }
}

/* The axes of `rows` rows, as a copy from the caller's array to a packed one, in a good order for the loops. */
static int find_axes(axis *axes, const array *kind, const view *host, int width, int64_t rows)
{
    int rank = 0;
    const int64_t *room = kind->room ? kind->room : kind->shape;
    int64_t packed = rows;
    for (int i = 0; i < kind->rank; i++) packed *= room[i];
    for (int i = -kind->rows; i < kind->rank; i++) {
        int64_t count = i < 0 ? rows : kind->shape[i];
        int64_t stride = kind->pairs && i == kind->rank - 1 ? 1 : host->strides[i + kind->rows] * (1 + kind->pairs);
        packed /= i < 0 ? rows : room[i];
        axis next = {count, packed * dtype_bytes[kind->type], stride * width};
        if (count == 1) continue;
        bool follows = rank && axes[rank - 1].from == next.from * count && axes[rank - 1].to == next.to * count;
        if (follows) next.count *= axes[--rank].count;
        axes[rank++] = next;
    }
    if (!rank) axes[rank++] = (axis){1, dtype_bytes[kind->type], width};
    for (int i = 0; i < rank - 1; i++) {
        if (axes[i].from != width) continue;
        axis dense = axes[i]; /* goes last, and the axis that is dense in the packed array stays beside it */
        memmove(axes + i, axes + i + 1, (rank - 1 - i) * sizeof *axes);
        axes[rank - 1] = dense;
        break;
    }
    return rank;
}

typedef enum { FROM_HOST, TO_HOST } direction;

typedef struct {
    char *to;
    const char *from;
    dtype to_type, from_type;
    int rank;
    axis axes[MOST_AXES + 1];
    int64_t rows; /* that it copies */
} transfer;

static inline dtype type_of(const array *kind, const view *host)
{
    return host->type == DECLARED ? kind->type : (dtype)host->type;
}

/* What `copy_rows` has to do; or, for a field with gaps, as much of that as one transfer can. */
static transfer plan_copy(const array *kind, const view *host, int64_t first, int64_t rows, char *packed, direction way)
{
    dtype type = type_of(kind, host);
    int width = dtype_bytes[type];
    int64_t row = host->strides ? host->strides[0] * (1 + kind->pairs) : kind->count;
    int64_t offset = first * row, lines = 1;
    const field *f = host->points;
    if (f) {
        int64_t i = first % f->counts[0], line = first / f->counts[0], j = line % f->counts[1], k = line / f->counts[1];
        offset = (i * f->strides[0] + j * f->strides[1] + k * f->strides[2]) * (1 + kind->pairs);
        lines = i ? 1 : least(rows / f->counts[0], f->counts[1] - j);
        rows = least(rows, f->counts[0] - i);
    }
    char *start = (char *)host->data + offset * width;
    transfer t = {packed, start, kind->type, type, 1, {{rows * kind->count, dtype_bytes[kind->type], width}}, rows};
    if (host->strides) t.rank = find_axes(t.axes, kind, host, width, rows);
    if (lines > 1 && t.rank <= MOST_AXES) {
        memmove(t.axes + 1, t.axes, t.rank++ * sizeof(axis));
        t.axes[0] = (axis){lines, rows * kind->bytes, f->strides[1] * width * (1 + kind->pairs)};
        t.rows *= lines;
    }
    if (way == FROM_HOST) return t;
    t.to = start, t.from = packed, t.to_type = type, t.from_type = kind->type;
    for (int i = 0; i < t.rank; i++) t.axes[i] = (axis){t.axes[i].count, t.axes[i].from, t.axes[i].to};
    return t;
}

static void copy_strided(const array *kind, const view *host, int64_t first, int64_t rows, char *packed, direction way)
{
    for (int64_t done = 0; done < rows;) {
        transfer t = plan_copy(kind, host, first + done, rows - done, packed + done * kind->bytes, way);
        copy_axes(t.to, t.to_type, t.from, t.from_type, t.axes, t.rank);
        done += t.rows;
    }
}

/* Copy `rows` rows, from row `first` of the caller's array. An array without rows is one row. */
SPECIALISED void copy_rows(const array *kind, const view *host, int64_t first, int64_t rows, char *packed,
                           direction way)
{
    dtype type = type_of(kind, host);
    if (!kind->count) return;
    if (host->strides) {
        copy_strided(kind, host, first, rows, packed, way);
        return;
    }
    int theirs = dtype_bytes[type], ours = dtype_bytes[kind->type];
    char *start = (char *)host->data + first * kind->count * theirs;
    if (type == kind->type)
        memcpy(way == TO_HOST ? start : packed, way == TO_HOST ? packed : start, rows * kind->bytes);
    else if (way == TO_HOST) copy_line(start, type, packed, kind->type, (axis){rows * kind->count, theirs, ours});
    else copy_line(packed, kind->type, start, type, (axis){rows * kind->count, ours, theirs});
}

/* A view of an array that the caller has described. If all its strides are zero, it is packed. */
static inline view view_of(const DESCRIPTION *described)
{
    if (!described) return (view){0};
    int64_t any = 0;
    for (int i = 0; i < MOST_AXES; i++) any |= described->strides[i];
    return (view){described->data, described->type, any ? described->strides : NULL};
}

static double from_half(uint16_t bits)
{
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

/* An element of an aligned, packed array of any type. */
static double element(const void *data, dtype type, int64_t i)
{
    switch (type) {
    case F16: return from_half(((const uint16_t *)data)[i]);
    case F32: return ((const float *)data)[i];
    case I8: return ((const int8_t *)data)[i];
    case I16: return ((const int16_t *)data)[i];
    case I32: return ((const int32_t *)data)[i];
    case I64: return (double)((const int64_t *)data)[i];
    case U8: return ((const uint8_t *)data)[i];
    case U16: return ((const uint16_t *)data)[i];
    case U32: return ((const uint32_t *)data)[i];
    case U64: return (double)((const uint64_t *)data)[i];
    default: return ((const double *)data)[i];
    }
}
