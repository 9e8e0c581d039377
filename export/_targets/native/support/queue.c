/* What the stages ask of a handle's device. The CPU does each thing at once, and a GPU has it queued. */

static inline int queue_status(const handle *net) { return on_gpu(net) ? net->context.queue->status : 0; }

/* The first of a value's banks. The CPU has only the one. */
static inline char *home_of(const handle *net, const array *kind)
{
    return net->values + (on_gpu(net) ? kind->gpu_offset : kind->offset);
}

static inline void copy_bytes(handle *net, char *to, const char *from, size_t bytes)
{
    if (on_gpu(net)) copy(&net->context, to, from, bytes);
    else if (bytes) memcpy(to, from, bytes);
}

static inline void clear_bytes(handle *net, char *start, size_t bytes)
{
    if (on_gpu(net)) fill(&net->context, start, bytes, 0, 1);
    else memset(start, 0, bytes);
}

/* Two int32. A GPU gets them as a kernel's parameter, which a graph can hold. */
static inline void put_pair(handle *net, char *to, const void *pair)
{
    uint64_t both;
    memcpy(&both, pair, sizeof both);
    if (on_gpu(net)) fill(&net->context, to, sizeof both, both, sizeof both);
    else memcpy(to, &both, sizeof both);
}

/* Bytes of the device's, where the host can read them. On a GPU it waits, and they last until the next copy. */
static inline char *readable(handle *net, char *start, size_t bytes)
{
    return on_gpu(net) ? download(net->context.queue, start, bytes) : start;
}

/* Between the caller's array and a packed one on the device. */
SPECIALISED void move_rows(handle *net, const array *kind, const view *host, int64_t first, int64_t rows, char *packed,
                           direction way)
{
    if (on_gpu(net)) copy_gpu_rows(&net->context, kind, host, first, rows, packed, way);
    else copy_rows(kind, host, first, rows, packed, way);
}

/* Repeat the last of `rows` rows up to `padded`. */
static inline void pad_rows(handle *net, const array *kind, char *packed, int64_t rows, int64_t padded)
{
    char *last = packed + (rows - 1) * kind->bytes;
    if (on_gpu(net)) {
        int width = dtype_bytes[kind->type];
        transfer t = {last + kind->bytes, last, kind->type, kind->type, 2,
                      {{padded - rows, kind->bytes, 0}, {kind->count, width, width}}};
        if (padded > rows) launch_move(net->context.queue, t, 0);
    } else {
        for (int64_t row = rows; row < padded; row++) memcpy(packed + row * kind->bytes, last, kind->bytes);
    }
}

#define ADD(TYPE) \
    for (int64_t i = 0; i < kind->count; i++) ((TYPE *)total)[i] += ((const TYPE *)part)[i]

static void add(handle *net, const array *kind, void *restrict total, void *restrict part)
{
    if (on_gpu(net)) {
        int index = kind->type == F32 ? ADD_F32 : kind->type == F64 ? ADD_F64 : ADD_I32;
        int64_t threads = net->context.queue->gpu->target->kernels[index].threads[0];
        const uint32_t work[] = {kind->count, 0};
        uint32_t blocks = (kind->count + threads - 1) / threads;
        dispatch(&net->context, index, blocks, 1, 1, 2, work, 2, (void *[]){total, part});
    } else if (kind->type == F32) ADD(float);
    else if (kind->type == F64) ADD(double);
    else if (dtype_bytes[kind->type] == 4) ADD(uint32_t);
    else ADD(uint64_t);
}

/* A handle has one working memory and one state, so work on a new stream follows its work on the last. */
static int use_stream(handle *net, void *stream)
{
    if (!on_gpu(net)) return 0;
    queue *q = &net->queue;
    if (q->unfinished && !is_captured(q, stream)) DRIVE(q, follow_event, stream, q->event, 0);
    else if (q->unfinished && stream != q->stream)
        return fail(net, CAPTURE,
                    "The stream is being captured in a graph, which cannot follow the handle's work on its last "
                    "stream. Call set_stream, or wait, before the capture begins.");
    if (!q->status) q->stream = stream;
    return 0;
}

static int finish_work(handle *net)
{
    if (on_gpu(net)) wait_for_stream(&net->queue);
    return 0;
}

/* End a call on a GPU. A failure of the queue is the cause of any other. */
static int leave_queue(handle *net, int status)
{
    queue *q = &net->queue;
    if (!leave_gpu(q)) return status;
    if (q->status == CAPTURE || q->status == ARCHITECTURE) return fail(net, q->status, "%s", describe(q->status));
    return fail(net, q->status, "On %s:%d, '%s' gave %s (%d). %s", maker_names[q->gpu->maker], q->gpu->index, q->failed,
                error_name(q), q->error, describe(q->status));
}

/* Find out where one of the caller's arrays is. It takes the host's for granted unless the handle is on a GPU. */
static inline int locate(handle *net, const char *name, view *given, int width)
{
    if (!on_gpu(net) || !given->data) return 0;
    const gpu *g = net->context.queue->gpu;
    int owner = owner_of(net->context.queue, given->data);
    given->on_gpu = owner != ON_HOST;
    if (given->on_gpu && owner != g->index)
        return fail(net, POINTER,
                    "'%.200s' is in the memory of %s:%d, but the handle is on %s:%d. Open a handle on each GPU, or "
                    "copy the array.",
                    name, maker_names[g->maker], owner, maker_names[g->maker], g->index);
    if (given->on_gpu && (uintptr_t)given->data % width)
        return fail(net, ARGUMENT,
                    "'%.200s' is on the GPU, where its address must be a multiple of %d, the size of its numbers.",
                    name, width);
    return queue_status(net);
}

static int require_host(handle *net, const char *name, const void *data)
{
    view given = {data};
    int status = locate(net, name, &given, 1);
    return status || !given.on_gpu ? status : fail(net, ARGUMENT, "'%.200s' must be in the host's memory.", name);
}

/* Changing the state: `begin_change`, then `pending` is pointed at each new array, and then `commit`. */

/* Where in the host's memory the next change to an array is written. */
static char *spare(const store *state, int index)
{
    char *first = state->banks[0] + states[index].offset;
    return state->current[index] == first ? state->banks[1] + states[index].offset : first;
}

static inline void begin_change(handle *net) { memcpy(net->pending, net->state->current, sizeof net->pending); }

/* The same on the device. A GPU's kernels write there at once, so it is not what they read. */
static inline char *next_place(const handle *net, int index)
{
    if (!on_gpu(net)) return spare(net->state, index);
    char *second = net->state->current[index] + STATE_BYTES;
    return net->pending[index] == second ? second + STATE_BYTES : second;
}

/* A GPU's state is copied back to its first bank, neighbours together, since the host's graph may hold its address.
   Handles that share it may have work on other streams, which must see it whole. */
static void commit(handle *net)
{
    char **current = net->state->current, **pending = net->pending;
    if (!on_gpu(net)) {
        memcpy(current, pending, sizeof net->pending);
        return;
    }
    if (net->state->handles > 1) wait_for_device(net->context.queue);
    for (int i = 0, last; i < STATES; i = last + 1) {
        for (last = i; last + 1 < STATES && pending[last + 1] - current[last + 1] == pending[i] - current[i];) last++;
        if (pending[i] != current[i])
            copy(&net->context, current[i], pending[i], states[last].offset + states[last].bytes - states[i].offset);
    }
    if (net->state->handles > 1) wait_for_stream(net->context.queue);
}

/* `commit`, for new arrays that are in the host's memory. */
static void commit_from_host(handle *net)
{
    int32_t step = net->state->step;
    for (int i = 0; on_gpu(net) && i < STATES; i++) {
        const char *given = net->pending[i];
        if (given == net->state->current[i]) continue;
        if (i == STEP_INDEX) memcpy(&step, given, sizeof step);
        upload(net->context.queue, net->pending[i] = next_place(net, i), given, states[i].bytes);
    }
    commit(net);
    if (!queue_status(net)) net->state->step = step;
}

static inline int64_t steps_taken(const handle *net)
{
    if (STEP_INDEX < 0) return 0;
    if (on_gpu(net)) return net->state->step;
    return (int64_t)element(net->state->current[STEP_INDEX < 0 ? 0 : STEP_INDEX], I32, 0);
}
