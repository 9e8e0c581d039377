/* Runs an entry point: its stages in order, over tiles or chunks of the caller's rows. */

typedef struct {
    handle *net;
    const entry *entry;
    const view *arrays;
    int64_t rows;
    char *const *state;
    void *results[MOST_RESULTS];
} call;

/* Rows of an input where `f` can read them, with the last one repeated up to `padded`. */
SPECIALISED void *place_rows(handle *net, const array *kind, const view *host, const function *f, int64_t first,
                             int64_t rows, int64_t padded)
{
    if (rows == f->rows && !host->strides && (host->type == DECLARED || host->type == (int)kind->type)) {
        char *start = (char *)host->data + first * kind->bytes;
        if (!((uintptr_t)start & ((f->lenient ? dtype_bytes[kind->type] : ALIGNMENT) - 1))) return start;
    }
    char *packed = net->values + kind->offset;
    copy_rows(kind, host, first, rows, packed, FROM_HOST);
    for (int64_t row = rows; row < padded; row++)
        memcpy(packed + row * kind->bytes, packed + (rows - 1) * kind->bytes, kind->bytes);
    return packed;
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
        else if (input->place == IN_VALUES) arguments[i] = c->net->values + values[input->index].offset;
        else arguments[i] = c->net->work;
    }
    return f->code(&c->net->context, arguments, c->results);
}

static void set_work(handle *net, int64_t first, int64_t second)
{
    const int32_t work[] = {(int32_t)first, (int32_t)second};
    memcpy(net->work, work, sizeof work);
}

static void keep_result(call *c, const slot *output, const void *result)
{
    const array *kind = output->place == IN_STATE ? &states[output->index] : &c->entry->values[output->index];
    char *target = c->net->values + kind->offset;
    if (output->place == IN_STATE) target = c->net->pending[output->index] = spare(c->net->state, output->index);
    if (kind->bytes) memcpy(target, result, kind->bytes);
}

static int run_once(call *c, const function *f)
{
    set_work(c->net, 0, 1); /* the first of one worker */
    if (run_function(c, f, 0, 0, 0)) return KERNEL;
    for (int i = 0; i < f->output_count; i++) keep_result(c, &f->outputs[i], c->results[i]);
    return 0;
}

/* The tile for the next of `left` rows: one that is padded, if that is less work than several smaller ones. */
static inline const function *choose_tile(const stage *s, int64_t left)
{
    enum { CALL_COST = 2 }; /* in rows */
    const function *f = s->functions, *last = f + s->function_count - 1;
    while (f < last && f->rows < left) f++;
    if (f->rows <= left || f == s->functions) return f;
    int64_t smaller = f[-1].rows;
    return f->rows + CALL_COST <= (left + smaller - 1) / smaller * (smaller + CALL_COST) ? f : f - 1;
}

static inline int run_map(call *c, const stage *s)
{
    for (int64_t first = 0, rows; first < c->rows; first += rows) {
        const function *f = choose_tile(s, c->rows - first);
        rows = least(f->rows, c->rows - first);
        if (run_function(c, f, first, rows, f->rows)) return KERNEL;
        for (int i = 0; i < f->output_count; i++) {
            const slot *output = &f->outputs[i];
            copy_rows(&c->entry->values[output->index], &c->arrays[output->argument], first, rows, c->results[i],
                      TO_HOST);
        }
    }
    return 0;
}

#define ADD(TYPE) \
    for (int64_t i = 0; i < kind->count; i++) ((TYPE *)total)[i] += ((const TYPE *)part)[i]

static void add(const array *kind, void *restrict total, const void *restrict part)
{
    if (kind->type == F32) ADD(float);
    else if (kind->type == F64) ADD(double);
    else if (dtype_bytes[kind->type] == 4) ADD(uint32_t);
    else ADD(uint64_t);
}

/* Chunks run from last to first. State is taken from the first, and so no chunk sees it changed. */
static int run_sum(call *c, const stage *s)
{
    const function *largest = &s->functions[s->function_count - 1];
    int64_t all = largest->rows ? c->rows : 1, chunk = largest->rows ? largest->rows : 1;
    for (int i = 0; i < largest->output_count; i++) {
        if (largest->outputs[i].place != IN_VALUES) continue;
        const array *kind = &c->entry->values[largest->outputs[i].index];
        memset(c->net->values + kind->offset, 0, kind->bytes);
    }
    for (int64_t first = ((all + chunk - 1) / chunk - 1) * chunk; first >= 0; first -= chunk) {
        int64_t rows = least(chunk, all - first);
        const function *f = s->functions;
        while (f < largest && f->rows < rows) f++;
        set_work(c->net, rows, first);
        if (run_function(c, f, first, rows, f->tile ? (rows + f->tile - 1) / f->tile * f->tile : rows)) return KERNEL;
        for (int i = 0; i < f->output_count; i++) {
            const slot *output = &f->outputs[i];
            if (output->place == IN_VALUES) {
                const array *kind = &c->entry->values[output->index];
                add(kind, c->net->values + kind->offset, c->results[i]);
            } else if (!first) {
                keep_result(c, output, c->results[i]);
            }
        }
    }
    return 0;
}

static inline bool is_due(const stage *s, int64_t step)
{
    return s->first <= step && step < s->until && (s->every == 1 || (step - s->first) % s->every == 0);
}

/* Whether a training step was finite. If not, say which losses were not. */
static int judge(const call *c, int64_t step)
{
    const array *kind = c->entry->report;
    const char *report = c->net->values + kind->offset;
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

static inline int run_stages(call *c)
{
    const entry *e = c->entry;
    handle *net = c->net;
    for (int i = 0; i < e->parameter_count; i++) {
        const parameter *p = &e->parameters[i];
        if (p->output || p->value->rows) continue;
        copy_rows(p->value, &c->arrays[i], 0, 1, net->values + p->value->offset, FROM_HOST);
        if (p->divisor && !(element(net->values + p->value->offset, p->value->type, 0) >= 1))
            return fail(net, ARGUMENT, "%s needs a '%s' of at least 1: the rows that were summed.", e->name,
                        p->value->name);
    }
    int64_t step = STEP_INDEX < 0 ? 0 : (int64_t)element(c->state[STEP_INDEX < 0 ? 0 : STEP_INDEX], I32, 0);
    for (const stage *s = e->stages; s < e->stages + e->stage_count; s++) {
        if (!is_due(s, step)) continue;
        int status = s->kind == MAP ? run_map(c, s) : s->kind == SUM ? run_sum(c, s) : run_once(c, s->functions);
        if (status) return fail(net, status, "%s: %s", e->name, describe(status));
    }
    for (int i = 0; i < e->parameter_count; i++) {
        const parameter *p = &e->parameters[i];
        if (p->output && !p->value->rows && c->arrays[i].data)
            copy_rows(p->value, &c->arrays[i], 0, 1, net->values + p->value->offset, TO_HOST);
    }
    return e->report ? judge(c, step) : 0;
}

SPECIALISED int check_arguments(handle *net, const entry *e, int64_t rows, const view *arrays)
{
    int fewest = e->rows && e->report;
    if (rows < fewest)
        return fail(net, SHAPE, "%s was given %" PRId64 " rows. It needs %d or more.", e->name, rows, fewest);
#pragma GCC unroll 4
    for (int i = 0; i < e->parameter_count; i++) {
        const array *kind = e->parameters[i].value;
        int type = arrays[i].type;
        if (!arrays[i].data && !e->parameters[i].optional && kind->count && (rows || !kind->rows))
            return fail(net, ARGUMENT, "%s was given a null pointer for '%s'. Pass an array.", e->name, kind->name);
        if (type != DECLARED && !((type == F32 || type == F64) && (kind->type == F32 || kind->type == F64)))
            return fail(net, ARGUMENT,
                        "%s cannot take '%s' as type %d. Only float and double are converted, to each other.", e->name,
                        kind->name, type);
    }
    return 0;
}

/* Changes to the state are kept only if the whole call succeeds. */
static int run_checked(handle *net, const entry *e, int64_t rows, const view *arrays)
{
    call c;
    c.net = net, c.entry = e, c.arrays = arrays, c.rows = rows;
    c.state = e->writes_state ? memcpy(net->pending, net->state->current, sizeof net->pending) : net->state->current;

    float_mode host = enter_kernels();
    int status = run_stages(&c);
    leave_kernels(host);
    if (e->writes_state && !status) memcpy(net->state->current, net->pending, sizeof net->pending);
    return status;
}

/* `run_checked`, for arrays that may overlap. An input whose rows an output could overwrite is copied first. */
static int run_overlapping(handle *net, const entry *e, int64_t rows, const view *given)
{
    view arrays[MOST_PARAMETERS];
    bool at_risk[MOST_PARAMETERS] = {0};
    int status = find_overlaps(net, e, rows, given, at_risk);
    if (status) return status;
    float_mode host = enter_kernels();
    for (int i = 0; i < e->parameter_count; i++) {
        const array *kind = e->parameters[i].value;
        char *copy = at_risk[i] ? malloc(rows * kind->bytes) : NULL;
        arrays[i] = at_risk[i] ? (view){copy, DECLARED, NULL} : given[i];
        if (copy) copy_rows(kind, &given[i], 0, rows, copy, FROM_HOST);
        else if (at_risk[i])
            status = fail(net, MEMORY, "%s has no memory to copy '%.200s', which an output overlaps. Keep them apart.",
                          e->name, kind->name);
    }
    leave_kernels(host);
    if (!status) status = run_checked(net, e, rows, arrays);
    for (int i = 0; i < e->parameter_count; i++)
        if (at_risk[i]) free((void *)arrays[i].data);
    return status;
}

/* `arrays` has the inputs and then the outputs. */
SPECIALISED int run_entry(handle *net, const entry *e, int64_t rows, const view *arrays)
{
    int status = check_arguments(net, e, rows, arrays);
    return status ? status : (are_apart(e, rows, arrays) ? run_checked : run_overlapping)(net, e, rows, arrays);
}
