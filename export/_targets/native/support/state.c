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

static int read_numbers(handle *net, const char *name, void *values, dtype type, int64_t count)
{
    int index = find_state(net, name, values, count < 0 ? INT64_MAX : count);
    if (index < 0) return -index;
    const array *kind = &states[index];
    float_mode host = enter_kernels();
    if (kind->type == F32 || kind->type == F64) {
        copy_rows(kind, &(view){values, type, NULL}, 0, 1, net->state->current[index], TO_HOST);
    } else {
        for (int64_t i = 0; i < count; i++) {
            double number = element(net->state->current[index], kind->type, i);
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

    char *target = spare(net->state, index);
    bool fits = true;
    float_mode host = enter_kernels();
    if (kind->type == F32 || kind->type == F64) copy_rows(kind, &(view){values, type, NULL}, 0, 1, target, FROM_HOST);
    else fits = to_integers(target, kind, values, type);
    leave_kernels(host);
    if (!fits)
        return fail(net, ARGUMENT, "'%s' holds integers (%s). Give whole numbers that fit.", name,
                    dtype_names[kind->type]);
    net->state->current[index] = target;
    return 0;
}
