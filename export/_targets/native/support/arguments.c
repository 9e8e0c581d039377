/* From the caller's arrays to a call of the stages: checking them, finding where they are, and parting them. */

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

/* Memory on the same side as the input `host`, for a packed copy of it. A GPU's rows have a second bank to spare. */
static char *borrow(handle *net, const entry *e, const array *kind, const view *host, int64_t rows)
{
    char *memory = NULL;
    if (!on_gpu(net) || !host->on_gpu) return malloc(rows * kind->bytes);
    if (rows <= e->gpu_rows) return in_bank(net, kind, 1);
    if (may_wait(&net->queue)) DRIVE(&net->queue, allocate, &memory, rows * kind->bytes);
    return memory;
}

static void give_back(handle *net, const entry *e, const view *borrowed, int64_t rows)
{
    if (!on_gpu(net) || !borrowed->on_gpu) {
        free((void *)borrowed->data);
    } else if (rows > e->gpu_rows && borrowed->data) {
        wait_for_stream(&net->queue);
        net->queue.gpu->driver.free((char *)borrowed->data);
    }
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
        char *apart = at_risk[i] ? borrow(net, e, kind, &given[i], rows) : NULL;
        arrays[i] = at_risk[i] ? (view){apart, DECLARED, NULL, given[i].on_gpu} : given[i];
        if (apart && given[i].on_gpu) move_rows(net, kind, &given[i], 0, rows, apart, FROM_HOST);
        else if (apart) copy_rows(kind, &given[i], 0, rows, apart, FROM_HOST);
        else if (at_risk[i])
            status = fail(net, MEMORY, "%s has no memory to copy '%.200s', which an output overlaps. Keep them apart.",
                          e->name, kind->name);
    }
    leave_kernels(host);
    if (!status) status = run_checked(net, e, rows, arrays);
    for (int i = 0; i < e->parameter_count; i++)
        if (at_risk[i]) give_back(net, e, &arrays[i], rows);
    return status;
}

/* Whether an array's strides say only that it is packed. */
static bool is_packed(const array *kind, const view *host, int64_t rows)
{
    axis axes[MOST_AXES + 1];
    int width = dtype_bytes[type_of(kind, host)];
    return !host->points && find_axes(axes, kind, host, width, kind->rows ? rows : 1) == 1 &&
           axes->from == width;
}

static int run_on_gpu(handle *net, const entry *e, int64_t rows, const view *given)
{
    view arrays[MOST_PARAMETERS];
    bool fits_a_graph = !e->report; /* which is found out first, so that a graph gets no part of a call */
    for (int i = 0; i < e->parameter_count; i++) {
        const array *kind = e->parameters[i].value;
        view *host = memcpy(&arrays[i], &given[i], sizeof(view));
        if (!kind->count || (kind->rows && !rows)) continue;
        int status = locate(net, kind->name, host, dtype_bytes[type_of(kind, host)]);
        if (status) return status;
        if (host->strides && is_packed(kind, host, rows)) host->strides = NULL;
        fits_a_graph &= host->on_gpu || !host->data || (is_one_number(kind) && !e->parameters[i].output);
    }
    if (!fits_a_graph && !may_wait(&net->queue)) return CAPTURE;
    return (are_apart(e, rows, arrays) ? run_checked : run_overlapping)(net, e, rows, arrays);
}

/* `arrays` has the inputs and then the outputs. */
SPECIALISED int run_entry(handle *net, const entry *e, int64_t rows, const view *arrays)
{
    int status = check_arguments(net, e, rows, arrays);
    if (status || on_gpu(net)) return status ? status : run_on_gpu(net, e, rows, arrays);
    return (are_apart(e, rows, arrays) ? run_checked : run_overlapping)(net, e, rows, arrays);
}
