/* Opening and closing handles. All the memory that evaluation and training need is taken here. */

static char *align(void *start) { return (char *)start + (-(uintptr_t)start & (ALIGNMENT - 1)); }

/* Pages that are never written cost nothing, so a program that only evaluates reads its weights from the library. */
static store *new_store(void)
{
    store *state = calloc(1, sizeof *state + ALIGNMENT + 2 * (size_t)STATE_BYTES);
    if (!state) return NULL;
    atomic_init(&state->handles, 0);
    atomic_init(&state->version, 0);
    state->banks[0] = align(state + 1);
    state->banks[1] = state->banks[0] + STATE_BYTES;
    for (int i = 0; i < STATES; i++) state->current[i] = (char *)BLOB + first_state[i];
    return state;
}

/* The last GPU or WRONG_ANSWER that left no handle to ask. Threads that fail at once write to different places. */
static const char *_Atomic parting_detail;

static void keep_detail(const handle *net, int status)
{
    static char kept[8][sizeof net->detail];
    static atomic_uint turn;
    parting_detail = strcpy(kept[turn++ % 8], *net->detail ? net->detail : describe(status));
}

/* Returns `status`, or else that of the work that was queued. */
static int release(handle *net, int status)
{
    float_mode host = enter_kernels();
    if (on_gpu(net)) {
        enter_gpu(&net->queue);
        close_queue(&net->queue);
        if (status) leave_gpu(&net->queue);
        else status = leave_queue(net, 0);
    }
    if (GPU_TARGETS && (status == GPU || status == WRONG_ANSWER)) keep_detail(net, status);
    if (net->state && atomic_fetch_sub(&net->state->handles, 1) == 1) {
        if (on_gpu(net)) close_gpu(&net->queue);
        free(net->state->gpu);
        free(net->state);
    }
    leave_kernels(host);
    free(net->memory);
    free(net);
    return status;
}

static int run_checks(handle *net);

static int prepare_cpu(handle *net, bool first)
{
    workspace *context = &net->context;
    if (first && !cpu_is_able()) return CPU;
    if (INTERNAL(find_kernels)(context)) return KERNEL;
    net->memory =
        calloc(1, 3 * (size_t)ALIGNMENT + VALUE_BYTES + PERMANENT_BYTES + context->local_bytes + SCRATCH_BYTES);
    if (!net->memory) return MEMORY;
    net->work = align(net->memory);
    net->values = net->work + ALIGNMENT;
    context->constants = (char *)BLOB;
    context->permanent = net->values + VALUE_BYTES;
    context->local = context->permanent + PERMANENT_BYTES;
    context->scratch = context->local + context->local_bytes;
    if (INTERNAL(initialize)(context)) return KERNEL;
    return first && !CHECKED_AT_BUILD ? run_checks(net) : 0;
}

/* No build can check a GPU's code, so the first handle on each GPU does. */
static int check_once(handle *net)
{
    static _Atomic uint64_t passed[HIP + 1]; /* a bit for each GPU */
    const gpu *g = net->queue.gpu;
    uint64_t bit = g->index < 64 ? (uint64_t)1 << g->index : 0;
    int status = passed[g->maker] & bit ? 0 : run_checks(net);
    if (!status) passed[g->maker] |= bit;
    return status;
}

static int prepare_gpu(handle *net, bool first)
{
    queue *q = net->context.queue = &net->queue;
    q->gpu = net->state->gpu;
    enter_gpu(q);
    open_queue(net);
    if (first && !q->status) {
        begin_change(net);
        for (int i = 0; i < STATES; i++) net->state->current[i] = q->gpu->memory + states[i].offset;
        commit_from_host(net);
    }
    wait_for_device(q);
    return leave_queue(net, first && !q->status ? check_once(net) : 0);
}

/* A handle with the `shared` state, on its device; or else with state of its own, on the device that is named. */
static int acquire(handle **result, store *shared, const char *device)
{
    bool cpu = shared ? !shared->gpu : device && !strcmp(device, "cpu");
    if (!cpu && !shared && !(GPU_TARGETS && device)) return DEVICE;
    handle *net = calloc(1, sizeof *net);
    if (!net) return MEMORY;
    store *state = net->state = shared ? shared : new_store();
    if (state) atomic_fetch_add(&state->handles, 1);

    float_mode host = enter_kernels();
    int status = state ? 0 : MEMORY;
    if (GPU_TARGETS && !status && !cpu && !shared)
        status = (state->gpu = calloc(1, sizeof(gpu))) ? find_gpu(state->gpu, device) : MEMORY;
    if (!status) status = GPU_TARGETS && !cpu ? prepare_gpu(net, !shared) : prepare_cpu(net, !shared);
    leave_kernels(host);
    if (status) return release(net, status);
    *result = net;
    return 0;
}
