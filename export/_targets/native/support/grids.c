/* Entry points on a grid of any size. It is cut into windows as by pinnion.runtime.format.grids, which explains how. */

#define END (INT64_C(1) << 40) /* in periods: as far as an array's window goes */

/* A run of the grid within a window, in periods. The answers from `first` to `last` are the whole grid's. */
typedef struct {
    int64_t shift, start, stop, first, last;
} piece;

/* A window along one axis. */
typedef struct {
    int count;
    piece pieces[2];
} span;

/* An entry point with the arrays of one grid, which can be checked as any other's are. */
typedef struct {
    entry entry;
    parameter parameters[MOST_PARAMETERS];
    array values[MOST_PARAMETERS];
    int64_t shapes[MOST_PARAMETERS][MOST_AXES + 1];
} sized_entry;

static inline int64_t size_on(const entry *e, const extent *x, int64_t size)
{
    int64_t period = e->axes[x->axis].period;
    return x->step * (size / period) + x->offsets[size % period];
}

static bool takes(const grid_axis *a, int64_t size)
{
    return size > 0 && a->least[size % a->period] && a->least[size % a->period] <= size;
}

static int size_entry(handle *net, sized_entry *s, const entry *e, const int64_t *sizes)
{
    for (int i = 0; i < e->axis_count; i++) {
        if (takes(&e->axes[i], sizes[i])) continue;
        int64_t next[2] = {sizes[i] < 0 ? 0 : least(sizes[i], END)};
        while (!takes(&e->axes[i], next[0])) next[0]++;
        for (next[1] = next[0] + 1; !takes(&e->axes[i], next[1]);) next[1]++;
        return fail(net, SHAPE,
                    "%s cannot take %" PRId64 " for n%d. The next sizes that it takes are %" PRId64 " and %" PRId64
                    ". Pad the grid to one.",
                    e->name, sizes[i], i + 1, next[0], next[1]);
    }
    s->entry = *e, s->entry.parameters = s->parameters, s->entry.sizes = sizes;
    for (int p = 0; p < e->parameter_count; p++) {
        const parameter *given = &e->parameters[p];
        array *kind = memcpy(&s->values[p], given->value, sizeof(array));
        s->parameters[p] = *given, s->parameters[p].value = kind;
        kind->shape = memcpy(s->shapes[p], kind->shape, kind->rank * sizeof(int64_t));
        for (const extent *x = given->extents; x < given->extents + given->extent_count; x++) {
            int64_t size = s->shapes[p][x->dim] = size_on(e, x, least(sizes[x->axis], END));
            if (kind->count && size >= END / kind->count)
                return fail(net, SHAPE, "%s was given a grid larger than any memory. Check its sizes.", e->name);
            kind->count *= size, kind->bytes *= size;
        }
    }
    return 0;
}

/* How many windows of `held` periods cover an axis: 0 if they are too short. It also gives the one of this `number`. */
static int64_t cut(const grid_axis *a, int64_t size, int64_t held, int64_t number, span *found)
{
    int64_t spare = size / a->period - held;
    *found = (span){1, {{0, 0, END, 0, END}}};
    if (spare <= 0 || held < a->fewest) return spare <= 0;
    int64_t seam = a->wraps ? held / 2 : 0, done = (seam ? seam : held) - a->trail, stride = held - a->lead - a->trail;
    int64_t tail = spare + seam + a->lead, ends = seam ? 1 : 2, first = done + (number - ends) * stride;
    piece start = {0, 0, seam ? seam : END, 0, done};
    piece end = {spare, seam, END, (tail > done ? tail : done) - spare, END};
    int64_t shift = least(first - a->lead, spare);
    if (number < ends) *found = (span){seam ? 2 : 1, {number ? end : start, end}};
    else found->pieces[0] = (piece){shift, 0, END, first - shift, least(first + stride, tail) - shift};
    return ends + (tail > done ? (tail - done + stride - 1) / stride : 0);
}

/* Copies what a window has of the caller's array `p` into the tile's, or the good answers out of it. */
static void move_window(call *c, int p, const array *room, char *place, const span *spans, const int64_t *held)
{
    const parameter *given = &c->entry->parameters[p];
    const view *whole = &c->arrays[p];
    queue *q = c->net->context.queue;
    direction way = given->output ? TO_HOST : FROM_HOST;
    bool staged = on_gpu(c->net) && !whole->on_gpu;
    char *packed = !staged ? place : given->output ? download(q, place, room->bytes) : pinned(q, room->bytes);
    if (!room->count || queue_status(c->net)) return;

    array part = *given->value;
    int64_t shape[MOST_AXES + 1], theirs[MOST_AXES + 1], ours[MOST_AXES + 1], width = 1 + part.pairs;
    for (int64_t i = part.rank - part.pairs - 1, their_step = 1, our_step = 1; i >= 0; i--) {
        theirs[i] = whole->strides ? whole->strides[i] : their_step, ours[i] = our_step;
        their_step *= part.shape[i], our_step *= room->shape[i];
    }
    part.shape = memcpy(shape, part.shape, part.rank * sizeof *shape), part.room = room->shape;
    for (int choice = 0; choice < 1 << given->extent_count; choice++) { /* of one piece along each axis */
        int64_t here = 0, there = 0;
        bool exists = true;
        for (int i = 0; exists && i < given->extent_count; i++) {
            const extent *x = &given->extents[i];
            const piece *run = &spans[x->axis].pieces[choice >> i & 1];
            int64_t size = size_on(c->entry, x, held[x->axis]);
            int64_t start = least((given->output ? run->first : run->start) * x->step, size);
            shape[x->dim] = least((given->output ? run->last : run->stop) * x->step, size) - start;
            here += start * ours[x->dim], there += (start + run->shift * x->step) * theirs[x->dim];
            exists = (choice >> i & 1) < spans[x->axis].count && shape[x->dim] > 0;
        }
        if (!exists) continue;
        char *start = packed + here * width * dtype_bytes[part.type];
        const char *data = (const char *)whole->data + there * width * dtype_bytes[type_of(&part, whole)];
        view host = {data, whole->type, theirs, whole->on_gpu};
        if (staged) copy_rows(&part, &host, 0, 1, start, way);
        else move_rows(c->net, &part, &host, 0, 1, start, way);
    }
    if (staged && !given->output) DRIVE(q, upload, place, packed, room->bytes, q->stream);
}

static const tile *cheapest_tile(const entry *e)
{
    const tile *best = NULL;
    double least_cost = INFINITY;
    for (const tile *t = e->tiles; t < e->tiles + e->tile_count; t++) {
        double cost = t->cost;
        for (int i = 0; i < e->axis_count; i++) cost *= cut(&e->axes[i], e->sizes[i], t->periods[i], 0, &(span){0});
        if (cost && cost < least_cost) best = t, least_cost = cost;
    }
    return best;
}

/* A tile's parameters are the entry point's, with the window's sizes after the inputs. */
static int run_windows(call *c)
{
    const entry *e = c->entry;
    const tile *t = cheapest_tile(e);
    call inner = *c;
    inner.entry = t->entry;
    handle *net = c->net;
    int inputs = 0;
    for (; !e->parameters[inputs].output; inputs++) {
        const array *room = t->entry->parameters[inputs].value;
        if (e->parameters[inputs].extent_count) clear_bytes(net, home_of(net, room), room->bytes);
        else move_rows(net, room, &c->arrays[inputs], 0, 1, home_of(net, room), FROM_HOST);
    }

    span spans[MOST_AXES];
    int64_t held[MOST_AXES], counts[MOST_AXES], windows = 1;
    for (int i = 0; i < e->axis_count; i++) {
        int64_t period = e->axes[i].period, remainder = e->sizes[i] % period;
        held[i] = least(e->sizes[i], t->periods[i] * period + remainder);
        windows *= counts[i] = cut(&e->axes[i], e->sizes[i], t->periods[i], 0, &spans[i]);
        const int32_t pair[] = {t->periods[i] - held[i] / period, remainder};
        put_pair(net, home_of(net, t->entry->parameters[inputs].value) + i * sizeof pair, pair);
    }
    for (int64_t window = 0; window < windows && !queue_status(net); window++) {
        for (int64_t i = e->axis_count - 1, rest = window; i >= 0; rest /= counts[i--])
            cut(&e->axes[i], e->sizes[i], t->periods[i], rest % counts[i], &spans[i]);
        for (int p = 0; p < e->parameter_count; p++) {
            if (p == inputs && run_once(&inner, t->entry->stages[target_of(net)]->functions))
                return fail(net, KERNEL, "%s: %s", e->name, describe(KERNEL));
            const array *room = t->entry->parameters[p + (p >= inputs)].value;
            if (e->parameters[p].extent_count) move_window(c, p, room, value_of(&inner, room), spans, held);
        }
    }
    return 0;
}

static int run_sized(handle *net, const entry *e, int64_t rows, const view *arrays)
{
    (void)rows;
    return run_entry(net, e, 1, arrays);
}

static int run_grid(handle *net, const entry *e, const int64_t *sizes, const view *arrays)
{
    sized_entry s;
    int status = size_entry(net, &s, e, sizes);
    return status ? status : run_sized(net, &s.entry, 1, arrays);
}

/* Each size is that of the first input along its axis. */
static int run_grid_from_fortran(handle *net, const entry *e, const fortran_array *given, fortran_layout layout)
{
    int64_t sizes[MOST_AXES];
    for (int p = e->parameter_count - 1; p >= 0; p--) {
        const parameter *each = &e->parameters[p];
        for (const extent *x = each->extents; x < each->extents + each->extent_count; x++)
            sizes[x->axis] = given[p].shape[own_axis(each->value, layout, x->dim)];
    }
    sized_entry s;
    int status = size_entry(net, &s, e, sizes);
    return status ? status : run_from_fortran(net, run_sized, &s.entry, given, layout);
}

/* Each output's shape, from that of the input `p`, which has every axis of the grid. */
static int give_shapes(handle *net, const entry *e, int p, const int64_t *given, int64_t *const *shapes, bool in_order)
{
    int64_t sizes[MOST_AXES];
    const parameter *input = &e->parameters[p];
    fortran_layout layout = {in_order};
    if (!given) return fail(net, ARGUMENT, "The shape of '%.200s' is null. Pass an array.", input->value->name);
    for (const extent *x = input->extents; x < input->extents + input->extent_count; x++)
        sizes[x->axis] = given[own_axis(input->value, layout, x->dim)];
    sized_entry s;
    int status = size_entry(net, &s, e, sizes);
    for (int i = 0; !status && i < e->parameter_count; i++) {
        const array *kind = &s.values[i];
        for (int dim = 0; dim < own_axes(kind); dim++) {
            int place = own_axis(kind, layout, dim);
            if (e->parameters[i].output && *shapes) (*shapes)[place] = kind->shape[dim];
            if (i == p && given[place] != kind->shape[dim])
                return fail(net, SHAPE, "Axis %d of '%.200s' must have the size %" PRId64 ", not %" PRId64 ".",
                            place + 1, kind->name, kind->shape[dim], given[place]);
        }
        shapes += e->parameters[i].output;
    }
    return status;
}
