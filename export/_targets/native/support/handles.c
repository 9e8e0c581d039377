/* Opening and closing handles. All the memory that evaluation and training need is taken here. */

__attribute__((format(printf, 3, 4), cold)) static int fail(handle *net, int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(net->detail, sizeof net->detail, format, arguments);
    va_end(arguments);
    return status;
}

static const char *describe(int status)
{
    return status >= 0 && status < (int)(sizeof messages / sizeof *messages) ? messages[status] : "Unknown status.";
}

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

/* Where the next change to an array of the state is written. */
static char *spare(const store *state, int index)
{
    char *first = state->banks[0] + states[index].offset;
    return state->current[index] == first ? state->banks[1] + states[index].offset : first;
}

/* Whether another handle has begun to change the state since this one's call began to read it. */
static inline bool has_changed(const handle *net)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&net->state->version, memory_order_relaxed) != net->version;
}

static int release(handle *net)
{
    if (!net) return 0;
    if (net->state && atomic_fetch_sub(&net->state->handles, 1) == 1) free(net->state);
    free(net->memory);
    free(net);
    return 0;
}

static int prepare(handle *net, store *shared)
{
    workspace *context = &net->context;
    if (INTERNAL(find_kernels)(context)) return KERNEL;
    net->state = shared ? shared : new_store();
    if (!net->state) return MEMORY;
    atomic_fetch_add(&net->state->handles, 1);

    net->memory =
        calloc(1, 3 * (size_t)ALIGNMENT + VALUE_BYTES + PERMANENT_BYTES + context->local_bytes + SCRATCH_BYTES);
    if (!net->memory) return MEMORY;
    net->work = align(net->memory);
    net->values = net->work + ALIGNMENT;
    context->permanent = net->values + VALUE_BYTES;
    context->local = context->permanent + PERMANENT_BYTES;
    context->scratch = context->local + context->local_bytes;

    float_mode host = enter_kernels();
    int failed = INTERNAL(initialize)(context);
    leave_kernels(host);
    return failed ? KERNEL : 0;
}

static int run_checks(handle *net);

static int acquire(handle **result, store *shared)
{
    if (!shared && !cpu_is_able()) return CPU;
    handle *net = calloc(1, sizeof *net);
    int status = net ? prepare(net, shared) : MEMORY;
    if (!status && !shared && !CHECKED_AT_BUILD) status = run_checks(net);
    if (status) release(net);
    else *result = net;
    return status;
}
