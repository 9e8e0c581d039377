/* Runs an entry point's stages in order, over tiles or chunks of the caller's rows, on the CPU or a GPU. */

typedef struct {
    handle *net;
    const entry *entry;
    const view *arrays;
    int64_t rows;
    char *const *state;
    bool moved[MOST_VALUES]; /* on a GPU, whether a value is now in the second bank */
    void *results[MOST_RESULTS];
} call;

static inline char *in_bank(const handle *net, const array *kind, int bank)
{
    return home_of(net, kind) + (on_gpu(net) ? bank * (size_t)GPU_VALUE_BYTES : 0);
}

static inline char *value_of(const call *c, const array *kind)
{
    return in_bank(c->net, kind, on_gpu(c->net) && c->moved[kind - c->entry->values]);
}

static inline const array *kind_of(const call *c, const slot *s)
{
    return s->place == IN_STATE ? &states[s->index] : &c->entry->values[s->index];
}

/* Rows of the caller's array, if `f` can take them where they lie. */
SPECIALISED char *as_they_lie(const handle *net, const array *kind, const view *host, const function *f, int64_t first,
                              int64_t rows)
{
    bool whole = rows == f->rows || (on_gpu(net) && f->any_rows);
    if (!whole || host->strides || type_of(kind, host) != kind->type || (on_gpu(net) && !host->on_gpu)) return NULL;
    char *start = (char *)host->data + first * kind->bytes;
    return (uintptr_t)start & ((f->lenient ? dtype_bytes[kind->type] : ALIGNMENT) - 1) ? NULL : start;
}

/* Rows of an input where `f` can read them, with the last one repeated up to `padded`. */
SPECIALISED void *place_rows(handle *net, const array *kind, const view *host, const function *f, int64_t first,
                             int64_t rows, int64_t padded)
{
    char *packed = as_they_lie(net, kind, host, f, first, rows);
    if (packed) return packed;
    move_rows(net, kind, host, first, rows, packed = home_of(net, kind), FROM_HOST);
    pad_rows(net, kind, packed, rows, padded);
    return packed;
}

static inline void set_work(handle *net, int64_t first, int64_t second)
{
    net->context.work[0] = first, net->context.work[1] = second;
}

static void *place_work(handle *net, const function *f)
{
    if (!on_gpu(net) || !f->in_place) put_pair(net, net->work, net->context.work);
    return net->work;
}

static inline int run_function(call *c, const function *f, int64_t first, int64_t rows, int64_t padded)
{
    void *arguments[MOST_ARGUMENTS];
    for (int i = 0; i < f->input_count; i++) {
        const slot *input = &f->inputs[i];
        const array *values = c->entry->values;
        if (input->place == IN_STATE) arguments[i] = c->state[input->index];
        else if (input->place == IN_ROWS)
            arguments[i] =
                place_rows(c->net, &values[input->index], &c->arrays[input->argument], f, first, rows, padded);
        else if (input->place == IN_VALUES) arguments[i] = value_of(c, &values[input->index]);
        else arguments[i] = place_work(c->net, f);
    }
    return f->code(&c->net->context, arguments, c->results);
}

/* Where a result belongs. It takes the place of the array that later stages read only when it is accepted. */
static char *place_for(const call *c, const slot *output)
{
    if (output->place == IN_STATE) return next_place(c->net, output->index);
    return in_bank(c->net, kind_of(c, output), on_gpu(c->net) && !c->moved[output->index]);
}

static void keep_result(call *c, const slot *output, const char *result)
{
    char *target = place_for(c, output);
    if (result != target) copy_bytes(c->net, target, result, kind_of(c, output)->bytes);
}

static void accept_result(call *c, const slot *output)
{
    if (output->place == IN_STATE) c->net->pending[output->index] = place_for(c, output);
    else if (on_gpu(c->net)) c->moved[output->index] ^= true;
}

static int run_once(call *c, const function *f)
{
    set_work(c->net, 0, 1); /* the first of one worker */
    for (int i = 0; f->in_place && i < f->output_count; i++) c->results[i] = place_for(c, &f->outputs[i]);
    if (run_function(c, f, 0, 0, 0)) return KERNEL;
    for (int i = 0; i < f->output_count; i++) {
        keep_result(c, &f->outputs[i], c->results[i]);
        accept_result(c, &f->outputs[i]);
    }
    return 0;
}

/* The tile for the next of `left` rows: one that is padded, if that is less work than several smaller ones. On a GPU
   that is always so, and of tiles that need no padding it is the largest that keeps the whole GPU busy. */
static inline const function *choose_tile(const handle *net, const stage *s, int64_t left)
{
    enum { CALL_COST = 2 }; /* in rows */
    const function *f = s->functions, *last = f + s->function_count - 1;
    if (on_gpu(net) && f->any_rows) {
        while (f < last && left > f[1].rows * (net->queue.gpu->multiprocessors - 1)) f++;
        return f;
    }
    while (f < last && f->rows < left) f++;
    if (f->rows <= left || f == s->functions || on_gpu(net)) return f;
    int64_t smaller = f[-1].rows;
    return f->rows + CALL_COST <= (left + smaller - 1) / smaller * (smaller + CALL_COST) ? f : f - 1;
}

/* For a function that takes any number of rows: as many as it can count, unless some must pass through the values. */
static int64_t rows_at_once(const call *c, const function *f)
{
    for (int i = 0; i < c->entry->parameter_count; i++) {
        const array *kind = c->entry->parameters[i].value;
        if (kind->rows && kind->count && !as_they_lie(c->net, kind, &c->arrays[i], f, 0, 0)) return c->entry->gpu_rows;
    }
    return 1 << 30;
}

static inline int run_map(call *c, const stage *s)
{
    handle *net = c->net;
    bool any_rows = on_gpu(net) && s->functions->any_rows;
    int64_t most = any_rows ? rows_at_once(c, s->functions) : INT64_MAX;
    for (int64_t first = 0, rows; first < c->rows; first += rows) {
        const function *f = choose_tile(net, s, rows = least(most, c->rows - first));
        if (any_rows) set_work(net, rows, 0);
        else rows = least(f->rows, rows);
        bool in_place = on_gpu(net) && f->in_place;
        for (int i = 0; in_place && i < f->output_count; i++) {
            const array *kind = kind_of(c, &f->outputs[i]);
            c->results[i] = as_they_lie(net, kind, &c->arrays[f->outputs[i].argument], f, first, rows);
            if (!c->results[i]) c->results[i] = home_of(net, kind);
        }
        if (run_function(c, f, first, rows, any_rows ? rows : f->rows)) return KERNEL;
        for (int i = 0; i < f->output_count; i++) {
            const array *kind = &c->entry->values[f->outputs[i].index];
            if (!in_place || c->results[i] == home_of(net, kind))
                move_rows(net, kind, &c->arrays[f->outputs[i].argument], first, rows, c->results[i], TO_HOST);
        }
    }
    return 0;
}

/* Chunks run from last to first. State is taken from the first, and so no chunk sees it changed. */
static int run_sum(call *c, const stage *s)
{
    const function *largest = &s->functions[s->function_count - 1];
    int64_t all = largest->rows ? c->rows : 1, chunk = largest->rows ? largest->rows : 1;
    int64_t last = ((all + chunk - 1) / chunk - 1) * chunk;
    if (last > 0 && kind_of(c, largest->outputs)->type == F16)
        return fail(c->net, SHAPE,
                    "%s sums in float16, so it takes %" PRId64 " rows at most. Give fewer, or export the weights as "
                    "float32.",
                    c->entry->name, chunk);
    for (int64_t first = last; first >= 0; first -= chunk) {
        int64_t rows = least(chunk, all - first);
        const function *f = s->functions;
        while (f < largest && f->rows < rows) f++;
        set_work(c->net, rows, first);
        for (int i = 0; f->in_place && i < f->output_count; i++) {
            const slot *output = &f->outputs[i];
            bool is_term = output->place == IN_VALUES && first < last;
            c->results[i] = is_term ? in_bank(c->net, kind_of(c, output), 2) : place_for(c, output);
        }
        if (run_function(c, f, first, rows, f->tile ? (rows + f->tile - 1) / f->tile * f->tile : rows)) return KERNEL;
        for (int i = 0; i < f->output_count; i++) {
            const slot *output = &f->outputs[i];
            if (output->place == IN_VALUES && first < last)
                add(c->net, kind_of(c, output), place_for(c, output), c->results[i]);
            else if (output->place == IN_VALUES || !first) keep_result(c, output, c->results[i]);
        }
    }
    for (const slot *output = largest->outputs; output < largest->outputs + largest->output_count; output++) {
        if (!all && output->place == IN_VALUES) clear_bytes(c->net, place_for(c, output), kind_of(c, output)->bytes);
        if (all || output->place == IN_VALUES) accept_result(c, output);
    }
    return 0;
}

static inline bool is_due(const stage *s, int64_t step)
{
    return s->first <= step && step < s->until && (s->every == 1 || (step - s->first) % s->every == 0);
}

/* Whether a training step was finite. If not, say which losses were not. */
static int judge(const call *c, const char *report, int64_t step)
{
    const array *kind = c->entry->report;
    int64_t count = kind->count - 1;
    if (element(report, kind->type, count) == 1) return 0;

    char causes[640] = "";
    for (int64_t i = 0; i < count; i++) {
        double loss = element(report, kind->type, i);
        size_t used = strlen(causes);
        if (!isfinite(loss))
            snprintf(causes + used, sizeof causes - used, "%s'%.100s' is %s", used ? ", " : "",
                     c->entry->report_names[i], isnan(loss) ? "nan" : "infinite");
    }
    return fail(c->net, NOT_FINITE,
                "Step %" PRId64 " is not finite: %s. The state is kept as it was after step %" PRId64 ". Lower the "
                "learning rate, and check the inputs for NaN and the model for a log, root or division at zero.",
                step + 1, *causes ? causes : "the gradient or the updated weights hold NaN or infinity", step);
}

static int check_divisor(call *c, const array *kind, const view *given)
{
    int32_t count;
    memcpy(&count, given->on_gpu ? readable(c->net, value_of(c, kind), sizeof count) : given->data, sizeof count);
    return count >= 1 ? 0
                      : fail(c->net, ARGUMENT, "%s needs a '%s' of at least 1: the rows that were summed.",
                             c->entry->name, kind->name);
}

/* A step's losses are the start of its report, so one wait serves both. */
static int finish_step(call *c, int64_t step)
{
    const entry *e = c->entry;
    int last = e->parameter_count - (e->report->count > 1); /* or the null one after the last, if it has no losses */
    const view *given = last < e->parameter_count ? &c->arrays[last] : &(view){0};
    const array *losses = e->parameters[last].value;
    if (given->on_gpu) move_rows(c->net, losses, given, 0, 1, value_of(c, e->report), TO_HOST);
    char *report = readable(c->net, value_of(c, e->report), e->report->bytes);
    if (queue_status(c->net)) return GPU;
    if (given->data && !given->on_gpu) copy_rows(losses, given, 0, 1, report, TO_HOST);
    return judge(c, report, step);
}

static inline bool must_pack(const handle *net, const entry *e)
{
    return e->packing && !on_gpu(net) && net->packed != net->version + 1;
}

static inline int run_stages(call *c)
{
    const entry *e = c->entry;
    handle *net = c->net;
    if (must_pack(net, e)) {
        if (run_once(c, e->packing)) return fail(net, KERNEL, "%s: %s", e->name, describe(KERNEL));
        net->packed = net->version + 1;
    }
    for (int i = 0; i < e->parameter_count; i++) {
        const parameter *p = &e->parameters[i];
        if (p->output || p->value->rows) continue;
        move_rows(net, p->value, &c->arrays[i], 0, 1, home_of(net, p->value), FROM_HOST);
        if (p->divisor && check_divisor(c, p->value, &c->arrays[i])) return ARGUMENT;
    }
    int64_t step = steps_taken(net);
    const stage *stages = e->stages[target_of(net)];
    for (const stage *s = stages; s < stages + e->stage_count; s++) {
        if (!is_due(s, step)) continue;
        int status = s->kind == MAP ? run_map(c, s) : s->kind == SUM ? run_sum(c, s) : run_once(c, s->functions);
        if (status) return status == KERNEL ? fail(net, status, "%s: %s", e->name, describe(status)) : status;
    }
    if (e->report) return finish_step(c, step);
    for (int pass = !on_gpu(net); pass < 2; pass++) { /* the host's arrays come last, so their wait is for them all */
        for (int i = 0; i < e->parameter_count; i++) {
            const parameter *p = &e->parameters[i];
            if (p->output && !p->value->rows && c->arrays[i].data && c->arrays[i].on_gpu != pass)
                move_rows(net, p->value, &c->arrays[i], 0, 1, value_of(c, p->value), TO_HOST);
        }
    }
    return 0;
}

static int run_windows(call *c);

/* Changes to the state are kept only if the whole call succeeds. */
static int run_checked(handle *net, const entry *e, int64_t rows, const view *arrays)
{
    call c;
    c.net = net, c.entry = e, c.arrays = arrays, c.rows = rows;
    c.state = e->writes_state ? net->pending : net->state->current;
    if (e->writes_state) begin_change(net);
    if (on_gpu(net)) memset(c.moved, 0, sizeof c.moved);

    float_mode host = enter_kernels();
    int status = GRIDS && e->tiles ? run_windows(&c) : run_stages(&c);
    leave_kernels(host);
    if (e->writes_state && !status) commit(net);
    if (on_gpu(net) && e->report && !status && !queue_status(net)) net->state->step++;
    return status;
}
