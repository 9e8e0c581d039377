/* Takes arrays from the Fortran module, which describes each with standard Fortran alone. */

enum { ABSENT = -1 };

typedef struct {
    const char *data;
    const char *next[FIELD_AXES]; /* along each axis, the element after the first */
    int64_t shape[FIELD_AXES];
    int type;
} fortran_array;

/* How Fortran's axes stand to ours. By default they are reversed, which puts the same bytes in the same order. */
typedef struct {
    bool points_first;
    int point_axes; /* along which the rows lie: none for one row */
} fortran_layout;

static inline int point_axes(const array *kind, fortran_layout layout) { return kind->rows ? layout.point_axes : 0; }
static inline int own_axes(const array *kind) { return kind->rank - kind->pairs; }

/* Where Fortran has a row's axis `dim`, and where the axes of points begin. */
static inline int own_axis(const array *kind, fortran_layout layout, int dim)
{
    return layout.points_first ? point_axes(kind, layout) + dim : own_axes(kind) - 1 - dim;
}

static inline int first_point_axis(const array *kind, fortran_layout layout)
{
    return layout.points_first ? 0 : own_axes(kind);
}

/* Whether an array is right, but perhaps for its number of rows. */
static bool rows_fit(const array *kind, const fortran_array *given, fortran_layout layout)
{
    for (int dim = 0; dim < own_axes(kind); dim++)
        if (given->shape[own_axis(kind, layout, dim)] != kind->shape[dim]) return false;
    return true;
}

/* The `counts` of points are named only if they are what is wrong, since they may be from the wrong axes. */
__attribute__((cold)) static int wrong_shape(handle *net, const entry *e, const array *kind, const fortran_array *given,
                                             fortran_layout layout, const int64_t *counts)
{
    char found[24 * FIELD_AXES] = "", wanted[24 * FIELD_AXES] = "";
    bool fits = rows_fit(kind, given, layout);
    int64_t sizes[FIELD_AXES];
    for (int dim = 0; dim < own_axes(kind); dim++) sizes[own_axis(kind, layout, dim)] = kind->shape[dim];
    for (int i = 0; i < point_axes(kind, layout); i++)
        sizes[first_point_axis(kind, layout) + i] = fits ? counts[i] : -1;
    for (int i = 0; i < own_axes(kind) + point_axes(kind, layout); i++) {
        sprintf(found + strlen(found), "%s%" PRId64, i ? ", " : "", given->shape[i]);
        sprintf(wanted + strlen(wanted), sizes[i] >= 0 ? "%s%" PRId64 : layout.point_axes > 1 ? "%s:" : "%sn",
                i ? ", " : "", sizes[i]);
    }
    layout.points_first = !layout.points_first;
    const char *hint = fits                             ? " Give every array the same number of points."
                       : e->tiles                       ? " Check points_first, and ask shapes for an output's."
                       : !rows_fit(kind, given, layout) ? ""
                       : layout.points_first            ? " For x(point, feature), pass points_first=.true."
                                                        : " For x(feature, point), leave out points_first.";
    return fail(net, SHAPE, "%s needs '%.200s' with the shape (%s), not (%s).%s", e->name, kind->name, wanted, found,
                hint);
}

/* The bytes from one element to the next along an axis, which are `usual` if there is no next. */
static inline int64_t spacing(const fortran_array *given, int i, int64_t usual)
{
    return given->data && given->shape[i] > 1 ? given->next[i] - given->data : usual;
}

typedef int runner(handle *net, const entry *e, int64_t rows, const view *arrays);

SPECIALISED int run_from_fortran(handle *net, runner *run, const entry *e, const fortran_array *given,
                                 fortran_layout layout)
{
    view arrays[MOST_PARAMETERS];
    field fields[MOST_PARAMETERS];
    int64_t strides[MOST_PARAMETERS][MOST_AXES], rows = e->rows;
    const int64_t *counts = NULL;
#pragma GCC unroll 4
    for (int p = 0; p < e->parameter_count; p++, given++) {
        const array *kind = e->parameters[p].value;
        arrays[p] = given->type == ABSENT ? (view){0} : (view){given->data, given->type, NULL};
        if (given->type == ABSENT) continue;

        int first = first_point_axis(kind, layout), used = 0;
        if (kind->rows && !counts) counts = given->shape + first;
        int64_t width = dtype_bytes[given->type == DECLARED ? (int)kind->type : given->type] << kind->pairs;
        int64_t packed = width, uneven = 0;
        bool fits = true, is_packed = true;
        strides[p][0] = 0;
#pragma GCC unroll 4
        for (int dim = own_axes(kind) - 1; dim >= 0; dim--) {
            int i = own_axis(kind, layout, dim);
            int64_t bytes = spacing(given, i, packed);
            fits &= given->shape[i] == kind->shape[dim], is_packed &= bytes == packed, uneven |= bytes;
            strides[p][dim + kind->rows] = bytes >> __builtin_ctzll(width);
            packed *= given->shape[i];
        }
        field *f = &fields[p];
        if (kind->rows) *f = (field){{1, 1, 1}, {packed >> __builtin_ctzll(width)}};
        for (int i = 0; i < point_axes(kind, layout); i++) { /* those with no gap between them are joined */
            int64_t count = given->shape[first + i], bytes = spacing(given, first + i, 0);
            int64_t stride = bytes >> __builtin_ctzll(width);
            fits &= count == counts[i], uneven |= bytes;
            bool follows = used && stride == f->strides[used - 1] * f->counts[used - 1];
            if (count != 1 && !follows) f->strides[used++] = stride;
            if (used) f->counts[used - 1] *= count;
        }
        if (!fits) return wrong_shape(net, e, kind, given, layout, counts);
        if (uneven & (width - 1))
            return fail(net, ARGUMENT, "The elements of '%.200s' are unevenly spaced. Pass a copy of it.", kind->name);
        if (kind->rows) {
            rows = f->counts[0] * f->counts[1] * f->counts[2], strides[p][0] = f->strides[0];
            is_packed &= used < 2 && f->strides[0] * width == packed;
            if (used > 1 && rows) arrays[p].points = f;
        }
        if (!is_packed) arrays[p].strides = strides[p];
    }
    return run(net, e, rows, arrays);
}

/* Whether the host can read an address, for when there is no handle to ask. The system checks what it is to write. */
static bool host_can_read(const void *address)
{
    int ends[2];
    if (pipe(ends)) return false;
    bool can = write(ends[1], address, 1) == 1;
    close(ends[0]), close(ends[1]);
    return can;
}

/* Fortran closes the gaps in a section of the state's values by reading it, which it cannot do on a GPU. */
static inline int may_pack(const ticket *given, const void *first)
{
    handle *net = NULL;
    int status = begin(given, READS, &net);
    if (status) return host_can_read(first) ? 0 : status;
    if (on_gpu(net) && owner_of(&net->queue, first) != ON_HOST)
        status = fail(net, ARGUMENT, "A state's values on the GPU must be contiguous. Pass a whole array.");
    return end(given, READS, net, status);
}

/* Every element along the first `rank` axes, from `start`. */
static void fill_with_nan(queue *q, const fortran_array *output, const char *start, int rank, bool pairs)
{
    if (rank > MOST_AXES) {
        for (int64_t i = 0; i < output->shape[rank - 1]; i++)
            fill_with_nan(q, output, start + i * spacing(output, rank - 1, 0), rank - 1, pairs);
        return;
    }
    dtype type = output->type;
    transfer t = {(char *)start, NULL, type, type, 1, {{1 + pairs, dtype_bytes[type]}}};
    for (int i = 0; i < rank; i++) t.axes[t.rank++] = (axis){output->shape[i], spacing(output, i, 0)};
    launch_move(q, t, UINT64_MAX);
}

/* After a failure: fills a real array with NaN if it is on the handle's GPU, unless a graph would do so at each launch.
   Returns whether Fortran should instead. */
static inline bool spoil(const ticket *given, const fortran_array *output, int rank, bool pairs)
{
    handle *net = NULL;
    if (output->type == ABSENT || !output->data) return false;
    if (begin(given, READS, &net)) return host_can_read(output->data);
    int owner = on_gpu(net) ? owner_of(&net->queue, output->data) : ON_HOST;
    if (owner != ON_HOST && owner == net->queue.gpu->index && !is_captured(&net->queue, net->queue.stream))
        fill_with_nan(&net->queue, output, output->data, rank, pairs);
    end(given, READS, net, 0);
    return owner == ON_HOST && host_can_read(output->data);
}
