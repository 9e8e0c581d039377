/* Takes arrays from the Fortran module, which describes each with standard Fortran alone. */

enum { ABSENT = -1 };

typedef struct {
    const char *data;
    const char *next[MOST_AXES]; /* along each axis, the element after the first */
    int64_t shape[MOST_AXES];
    int type;
} fortran_array;

/* How Fortran's axes stand to ours. By default they are reversed, which puts the same bytes in the same order. */
typedef struct {
    bool points_first, one_row;
} fortran_layout;

static inline int fortran_rank(const array *kind, fortran_layout layout)
{
    return kind->rank - kind->pairs + (kind->rows && !layout.one_row);
}

/* The size that Fortran's axis `i` must have. */
static inline int64_t fortran_size(const array *kind, fortran_layout layout, int64_t rows, int i)
{
    int ours = (layout.points_first ? i : fortran_rank(kind, layout) - 1 - i) - (kind->rows && !layout.one_row);
    return ours < 0 ? rows : kind->shape[ours];
}

enum { ANY_ROWS = -1 };

/* Whether an array is right, but perhaps for its number of rows. */
static bool rows_fit(const array *kind, const fortran_array *given, fortran_layout layout)
{
    for (int i = 0; i < fortran_rank(kind, layout); i++) {
        int64_t size = fortran_size(kind, layout, ANY_ROWS, i);
        if (size != ANY_ROWS && size != given->shape[i]) return false;
    }
    return true;
}

/* The number of rows is named only if it is what is wrong, since it may have been read from the wrong axis. */
__attribute__((cold)) static int wrong_shape(handle *net, const entry *e, const array *kind, const fortran_array *given,
                                             fortran_layout layout, int64_t rows)
{
    char found[24 * MOST_AXES] = "", wanted[24 * MOST_AXES] = "";
    bool fits = rows_fit(kind, given, layout);
    for (int i = 0; i < fortran_rank(kind, layout); i++) {
        int64_t size = fortran_size(kind, layout, fits ? rows : ANY_ROWS, i);
        sprintf(found + strlen(found), "%s%" PRId64, i ? ", " : "", given->shape[i]);
        sprintf(wanted + strlen(wanted), size == ANY_ROWS ? "%sn" : "%s%" PRId64, i ? ", " : "", size);
    }
    layout.points_first = !layout.points_first;
    const char *hint = fits                             ? " Give every array the same number of points."
                       : !rows_fit(kind, given, layout) ? ""
                       : layout.points_first            ? " For x(point, feature), pass points_first=.true."
                                                        : " For x(feature, point), leave out points_first.";
    return fail(net, SHAPE, "%s needs '%.200s' with the shape (%s), not (%s).%s", e->name, kind->name, wanted, found,
                hint);
}

typedef int runner(handle *net, const entry *e, int64_t rows, const view *arrays);

SPECIALISED int run_from_fortran(handle *net, runner *run, const entry *e, const fortran_array *given,
                                 fortran_layout layout)
{
    view arrays[MOST_PARAMETERS];
    int64_t strides[MOST_PARAMETERS][MOST_AXES], rows = layout.one_row ? 1 : e->rows ? -1 : 0;
#pragma GCC unroll 4
    for (int p = 0; p < e->parameter_count; p++, given++) {
        const array *kind = e->parameters[p].value;
        arrays[p] = given->type == ABSENT ? (view){0} : (view){given->data, given->type, NULL};
        if (given->type == ABSENT) continue;

        int rank = fortran_rank(kind, layout), skipped = kind->rows && layout.one_row;
        if (rows < 0 && kind->rows) rows = given->shape[layout.points_first ? 0 : rank - 1];
        int64_t width = dtype_bytes[given->type == DECLARED ? (int)kind->type : given->type] << kind->pairs;
        int64_t packed = width;
        strides[p][0] = 0;
#pragma GCC unroll 4
        for (int ours = rank - 1; ours >= 0; ours--) {
            int i = layout.points_first ? ours : rank - 1 - ours;
            if (given->shape[i] != fortran_size(kind, layout, rows, i))
                return wrong_shape(net, e, kind, given, layout, rows);
            int64_t bytes = given->data && given->shape[i] > 1 ? given->next[i] - given->data : packed;
            if (bytes & (width - 1))
                return fail(net, ARGUMENT, "The elements of '%.200s' are unevenly spaced. Pass a copy of it.",
                            kind->name);
            if (bytes != packed) arrays[p].strides = strides[p];
            strides[p][ours + skipped] = bytes >> __builtin_ctzll(width);
            packed *= given->shape[i];
        }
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

/* After a failure: fills a real array with NaN if it is on the handle's GPU, unless a graph would do so at each launch.
   Returns whether Fortran should instead. */
static inline bool spoil(const ticket *given, const fortran_array *output, int rank, bool pairs)
{
    handle *net = NULL;
    if (output->type == ABSENT || !output->data) return false;
    if (begin(given, READS, &net)) return host_can_read(output->data);
    int owner = on_gpu(net) ? owner_of(&net->queue, output->data) : ON_HOST;
    if (owner != ON_HOST && owner == net->queue.gpu->index && !is_captured(&net->queue, net->queue.stream)) {
        dtype type = output->type;
        transfer t = {(char *)output->data, NULL, type, type, 1, {{1 + pairs, dtype_bytes[type]}}};
        for (int i = 0; i < rank; i++)
            t.axes[t.rank++] = (axis){output->shape[i], output->shape[i] > 1 ? output->next[i] - output->data : 0};
        launch_move(&net->queue, t, UINT64_MAX);
    }
    end(given, READS, net, 0);
    return owner == ON_HOST && host_can_read(output->data);
}
