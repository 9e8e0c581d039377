/* Work for a GPU, queued on the host's stream: launches, copies, and the few waits. */

static bool is_captured(queue *q, void *stream)
{
    int capture = 0;
    DRIVE(q, is_capturing, stream, &capture);
    return capture;
}

/* The stream, for work that is about to be queued. */
static void *stream_of(queue *q)
{
    if (!q->started) q->capturing = is_captured(q, q->stream), q->started = !q->status;
    q->unfinished |= q->started && !q->capturing;
    return q->stream;
}

/* A graph cannot hold a wait, or the host's arrays. Trying would spoil the host's whole capture. */
static bool may_wait(queue *q)
{
    stream_of(q);
    if (q->capturing && !q->status) q->status = CAPTURE;
    return !q->status;
}

static void wait_for_stream(queue *q)
{
    if (may_wait(q)) DRIVE(q, wait, q->stream);
    if (!q->status) q->pinned_used = 0, q->unfinished = false;
}

static void wait_for_device(queue *q)
{
    if (may_wait(q)) DRIVE(q, wait_for_all);
    if (!q->status) q->unfinished = false;
}

static void launch(queue *q, int index, uint32_t x, uint32_t y, uint32_t z, void **parameters)
{
    const gpu_kernel *k = &q->gpu->target->kernels[index];
    void *stream = stream_of(q);
    if (x && y && z)
        DRIVE(q, launch, q->gpu->kernels[index], x, y, z, k->threads[0], k->threads[1], k->threads[2], k->shared,
              stream, parameters, NULL);
}

/* The kernel of `_mover.py`. With no source, each element gets `bits`. */
static void launch_move(queue *q, transfer t, uint64_t bits)
{
    enum { MOST_BLOCKS = 1 << 20 };
    int32_t to_width = dtype_bytes[t.to_type], from_width = t.from ? dtype_bytes[t.from_type] : 0;
    int64_t count = 1, threads, block = q->gpu->target->kernels[MOVE].threads[0];
    void *parameters[7 + 3 * (MOST_AXES + 1)] = {&t.to, &t.from, &to_width, &from_width, &bits, &count, &threads};
    for (int i = 0, next = 7; i <= MOST_AXES; i++) {
        if (i >= t.rank) t.axes[i] = (axis){1, 0, 0};
        count *= t.axes[i].count;
        parameters[next++] = &t.axes[i].count, parameters[next++] = &t.axes[i].to, parameters[next++] = &t.axes[i].from;
    }
    threads = least((count + block - 1) / block, MOST_BLOCKS) * block;
    launch(q, MOVE, threads / block, 1, 1, parameters);
}

/* Room for the host's side of a copy. It holds any one array of a call or of the state. Null after a failure. */
static char *pinned(queue *q, size_t bytes)
{
    if (q->pinned_used + bytes > PINNED_BYTES) wait_for_stream(q);
    if (!may_wait(q)) return NULL;
    char *start = q->pinned + q->pinned_used;
    q->pinned_used += aligned(bytes);
    return start;
}

static void upload(queue *q, char *to, const char *from, size_t bytes)
{
    for (size_t done = 0, piece; done < bytes; done += piece) {
        char *staged = pinned(q, piece = least(bytes - done, PINNED_BYTES));
        DRIVE(q, upload, to + done, memcpy(staged, from + done, piece), piece, q->stream);
    }
}

/* Waits. What it gives lasts until the next copy, and means nothing after a failure. */
static char *download(queue *q, const char *from, size_t bytes)
{
    char *staged = pinned(q, bytes);
    if (bytes) DRIVE(q, download, staged, from, bytes, q->stream);
    wait_for_stream(q);
    return q->status ? q->pinned : staged;
}

/* What a schedule is written in. `kernels.c` has the same for the CPU. */

static int dispatch(workspace *context, uint64_t index, uint32_t x, uint32_t y, uint32_t z, int constant_count,
                    const uint32_t *constants, int binding_count, void *const *bindings)
{
    void *parameters[binding_count + constant_count + 1];
    for (int i = 0; i < binding_count; i++) parameters[i] = (void *)&bindings[i];
    for (int i = 0; i < constant_count; i++) parameters[binding_count + i] = (void *)&constants[i];
    launch(context->queue, index, x, y, z, parameters);
    return context->queue->status;
}

static void copy(workspace *context, char *to, const char *from, size_t bytes)
{
    void *stream = stream_of(context->queue);
    if (bytes) DRIVE(context->queue, copy, to, from, bytes, stream);
}

static void fill(workspace *context, char *start, size_t bytes, uint64_t pattern, size_t width)
{
    dtype type = width == 1 ? U8 : width == 2 ? U16 : width == 4 ? U32 : U64;
    launch_move(context->queue, (transfer){start, NULL, type, type, 1, {{bytes / width, width, 0}}}, pattern);
}

static uint64_t load(workspace *context, const char *start, size_t width)
{
    uint64_t bits = 0;
    memcpy(&bits, download(context->queue, start, width), width);
    return context->queue->status ? 0 : bits;
}

/* The host's is given as a kernel's parameter, which a graph can hold. */
static inline bool is_one_number(const array *kind) { return !kind->rows && kind->count == 1; }

/* `copy_rows`, where `packed` is on the GPU. A host's array is converted on the host, and a GPU's on the GPU. */
static void copy_gpu_rows(workspace *context, const array *kind, const view *host, int64_t first, int64_t rows,
                          char *packed, direction way)
{
    queue *q = context->queue;
    size_t bytes = rows * kind->bytes;
    if (!bytes) return;
    if (host->on_gpu) {
        for (int64_t done = 0; done < rows;) {
            transfer t = plan_copy(kind, host, first + done, rows - done, packed + done * kind->bytes, way);
            launch_move(q, t, 0);
            done += t.rows;
        }
    } else if (way == TO_HOST) {
        char *staged = download(q, packed, bytes);
        if (!q->status) copy_rows(kind, host, first, rows, staged, TO_HOST);
    } else if (is_one_number(kind)) {
        uint64_t bits = 0;
        copy_rows(kind, host, 0, 1, (char *)&bits, FROM_HOST);
        fill(context, packed, bytes, bits, bytes);
    } else {
        char *staged = pinned(q, bytes);
        if (staged) copy_rows(kind, host, first, rows, staged, FROM_HOST);
        DRIVE(q, upload, packed, staged, bytes, q->stream);
    }
}
