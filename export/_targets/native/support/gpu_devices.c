/* Choosing a GPU, loading a target on it, and giving a handle its queue. All the GPU's memory is taken here. */

enum { CURRENT = -1 };

/* "cuda" or "hip", which may end in an index. False unless the library has a target for it. */
static bool parse_device(const char *name, maker *who, int *index)
{
    size_t length = strcspn(name, ":"), digits = name[length] ? strspn(name + length + 1, "0123456789") : 0;
    if (name[length] && (!digits || digits > 6 || name[length + 1 + digits])) return false;
    *index = digits ? atoi(name + length + 1) : CURRENT;
    for (const gpu_target *t = gpu_targets; t->architecture; t++) {
        const char *known = t->maker == HIP && length == 4 ? "rocm" : maker_names[t->maker];
        if (strlen(known) == length && !strncmp(name, known, length)) return *who = t->maker, true;
    }
    return false;
}

/* CUDA's context is the thread's own if that is on the right GPU, and else the primary one, as CUDA's runtime has. */
static int choose_device(gpu *g)
{
    const driver *d = &g->driver;
    int count = 0, current = 0, error = d->initialise(0);
    if (!error) error = d->count(&count);
    if (error) return error == DRIVER_NO_DEVICE ? NO_GPU : DRIVER;
    if (g->maker == CUDA && d->current_context(&g->context)) return GPU;
    if ((g->maker == HIP || g->context) && d->current_device(&current)) return GPU;
    if (g->index == CURRENT) g->index = current;
    if (g->index >= count) return NO_GPU;
    g->device = g->index;
    if (g->maker == CUDA && !(g->context && g->index == current)) {
        if (!(error = d->device(&g->device, g->index))) error = d->retain_context(&g->context, g->device);
        if (error) return error == DRIVER_OUT_OF_MEMORY ? MEMORY : NO_GPU;
        g->retained = true;
    }
    enum { CUDA_MULTIPROCESSORS = 16, HIP_MULTIPROCESSORS = 63 };
    int attribute = g->maker == CUDA ? CUDA_MULTIPROCESSORS : HIP_MULTIPROCESSORS;
    return d->attribute(&g->multiprocessors, attribute, g->device) ? GPU : 0;
}

static int find_gpu(gpu *g, const char *name)
{
    if (!parse_device(name, &g->maker, &g->index)) return DEVICE;
    if (!open_driver(&g->driver, g->maker)) return DRIVER;
    int hosts = hosts_error(g), status = choose_device(g);
    forget_our_errors(g, hosts);
    return status;
}

/* To try a wrong code object would replace an error that the host has yet to ask for. The layout of HIP's properties
   changes between versions, so the name is searched for. */
static bool is_amd_architecture(queue *q, const char *name)
{
    _Alignas(16) char properties[4096] = {0};
    size_t length = strlen(name);
    DRIVE(q, properties, properties, q->gpu->index);
    for (const char *at = properties; at + length < properties + sizeof properties; at++)
        if (!memcmp(at, name, length) && (!at[length] || at[length] == ':')) return true;
    return false;
}

/* The first target that the driver takes. They come newest first. */
static void load_target(queue *q)
{
    enum { MOST_DYNAMIC_SHARED = 8, INVALID_IMAGE = 200, NO_BINARY = 209, INVALID_PTX = 218, NEWER_PTX = 222 };
    gpu *g = q->gpu;
    for (const gpu_target *t = gpu_targets; t->architecture && !g->target && !q->status; t++) {
        if (t->maker != g->maker || (t->maker == HIP && !is_amd_architecture(q, t->architecture))) continue;
        DRIVE(q, load, &g->images[0], BLOB + t->images[0]);
        if (!q->status) g->target = t;
        else if (q->error == INVALID_IMAGE || q->error == NO_BINARY || q->error == INVALID_PTX || q->error == NEWER_PTX)
            q->status = 0, g->images[0] = NULL;
    }
    if (!q->status && !g->target) q->status = ARCHITECTURE;
    if (q->status) return;
    for (int i = 1; i < g->target->image_count; i++) DRIVE(q, load, &g->images[i], BLOB + g->target->images[i]);
    for (int i = 0; i < g->target->kernel_count; i++) {
        const gpu_kernel *k = &g->target->kernels[i];
        DRIVE(q, kernel, &g->kernels[i], g->images[k->image], k->name);
        if (g->maker == CUDA && k->shared)
            DRIVE(q, set_kernel_attribute, g->kernels[i], MOST_DYNAMIC_SHARED, k->shared);
    }
    DRIVE(q, allocate, &g->memory, GPU_BANKS * (size_t)STATE_BYTES + g->target->constant_bytes + ALIGNMENT);
}

/* With the GPU current. The first handle on it loads the target. */
static void open_queue(handle *net)
{
    enum { WITHOUT_TIMING = 2 };
    workspace *context = &net->context;
    queue *q = context->queue;
    gpu *g = q->gpu;
    bool first = !g->target;
    if (first) load_target(q);
    if (q->status) return;
    size_t values = GPU_BANKS * (size_t)GPU_VALUE_BYTES, permanent = aligned(g->target->permanent_bytes);
    DRIVE(q, allocate, &q->memory, ALIGNMENT + values + permanent + g->target->scratch_bytes);
    DRIVE(q, allocate_pinned, &q->pinned, PINNED_BYTES, 0);
    DRIVE(q, create_event, &q->event, WITHOUT_TIMING);
    if (q->status) return;

    net->target = 1 + (g->target - gpu_targets);
    net->work = q->memory;
    net->values = net->work + ALIGNMENT;
    context->permanent = net->values + values;
    context->scratch = context->permanent + permanent;
    context->constants = g->memory + GPU_BANKS * (size_t)STATE_BYTES;
    if (first) upload(q, context->constants, BLOB + g->target->constants, g->target->constant_bytes);
    g->target->initialize(context);
}

/* With the GPU current. It does not use the stream, which the host may have destroyed. */
static void close_queue(queue *q)
{
    const driver *d = &q->gpu->driver;
    DRIVE(q, wait_for_all);
    if (q->entered && q->event) d->destroy_event(q->event);
    if (q->entered && q->pinned) d->free_pinned(q->pinned);
    if (q->entered && q->memory) d->free(q->memory);
}

/* After its last queue, `q`. */
static void close_gpu(queue *q)
{
    const gpu *g = q->gpu;
    enter_gpu(q);
    if (q->entered && g->memory) g->driver.free(g->memory);
    for (int i = 0; q->entered && i < MOST_GPU_IMAGES; i++)
        if (g->images[i]) g->driver.unload(g->images[i]);
    leave_gpu(q);
    if (g->retained) g->driver.release_context(g->device);
}
