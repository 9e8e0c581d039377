/* Reading and writing one array of the state, by name. */

/* The index of an array that has `count` numbers, or the negative of a status. A negative `count` accepts any. */
static int find_state(handle *net, const char *name, const void *values, int64_t count)
{
    if (!name || (!values && count)) return -fail(net, ARGUMENT, "A null pointer was given for a name or its values.");
    for (int i = 0; i < STATES; i++) {
        if (strcmp(states[i].name, name)) continue;
        if (count >= 0 && count != states[i].count)
            return -fail(net, SHAPE, "'%s' has %" PRId64 " numbers, but the array given has %" PRId64 ".", name,
                         states[i].count, count);
        return i;
    }
    return -fail(net, NAME, "The state has no '%.200s'. The header lists its names, and so does `pinnion inspect`.",
                 name);
}

static int count_numbers(handle *net, const char *name, int64_t *count)
{
    int index = find_state(net, name, count, -1);
    if (index < 0) return -index;
    *count = states[index].count;
    return 0;
}

static inline bool is_real(const array *kind) { return kind->type == F32 || kind->type == F64; }

/* Only the host converts other types. */
static int locate_numbers(handle *net, const array *kind, view *values)
{
    return is_real(kind) ? locate(net, kind->name, values, dtype_bytes[values->type])
                         : require_host(net, kind->name, values->data);
}

static int read_numbers(handle *net, const char *name, void *values, dtype type, int64_t count)
{
    int index = find_state(net, name, values, count < 0 ? INT64_MAX : count);
    if (index < 0) return -index;
    const array *kind = &states[index];
    view given = {values, type};
    int status = locate_numbers(net, kind, &given);
    if (status) return status;

    float_mode host = enter_kernels();
    if (is_real(kind)) {
        move_rows(net, kind, &given, 0, 1, net->state->current[index], TO_HOST);
    } else {
        const char *stored = readable(net, net->state->current[index], kind->bytes);
        for (int64_t i = 0; i < count; i++) {
            double number = element(stored, kind->type, i);
            copy_line((char *)values + i * dtype_bytes[type], type, (const char *)&number, F64, (axis){1, 0, 0});
        }
    }
    leave_kernels(host);
    return 0;
}

/* Store whole numbers. Returns false if one is not whole, or does not fit. */
static bool to_integers(char *target, const array *kind, const char *values, dtype type)
{
    int width = dtype_bytes[kind->type];
    for (int64_t i = 0; i < kind->count; i++) {
        double number;
        copy_line((char *)&number, F64, values + i * dtype_bytes[type], type, (axis){1, 0, 0});
        if (!(number >= -0x1p63 && number < 0x1p64)) return false;
        uint64_t bits = number < 0 ? (uint64_t)(int64_t)number : (uint64_t)number;
        memcpy(target + i * width, &bits, width);
        if (element(target, kind->type, i) != number) return false;
    }
    return true;
}

static int write_numbers(handle *net, const char *name, const void *values, dtype type, int64_t count)
{
    int index = find_state(net, name, values, count < 0 ? INT64_MAX : count);
    if (index < 0) return -index;
    const array *kind = &states[index];
    if (kind->type == F16) return fail(net, ARGUMENT, "'%s' is float16. Set it by restoring a checkpoint.", name);
    view given = {values, type};
    int status = locate_numbers(net, kind, &given);
    if (status) return status;

    float_mode host = enter_kernels();
    begin_change(net);
    if (is_real(kind)) {
        move_rows(net, kind, &given, 0, 1, net->pending[index] = next_place(net, index), FROM_HOST);
        commit(net);
    } else if (to_integers(net->pending[index] = spare(net->state, index), kind, values, type)) {
        commit_from_host(net);
    } else {
        status = fail(net, ARGUMENT, "'%s' holds integers (%s). Give whole numbers that fit.", name,
                      dtype_names[kind->type]);
    }
    leave_kernels(host);
    return status;
}
