/* The self-test: every compiled function, on inputs for which JAX's answers are known. */

static inline int64_t count_of(const answer *known) { return known->data.bytes / dtype_bytes[known->type]; }

/* The next part of `room`, which is a GPU's memory. */
static char *carve(char **room, size_t bytes) { return (*room += aligned(bytes)) - aligned(bytes); }

static char *place_sample(handle *net, const sample *s, char **room)
{
    if (!on_gpu(net)) return (char *)BLOB + s->offset;
    char *start = carve(room, s->bytes);
    upload(&net->queue, start, BLOB + s->offset, s->period);
    for (size_t done = s->period; done < s->bytes; done *= 2)
        copy(&net->context, start + done, start, least(done, s->bytes - done));
    return start;
}

static double *add_result(handle *net, const answer *known, char *result, double *sums)
{
    size_t width = dtype_bytes[known->type];
    for (size_t done = 0, piece; done < known->data.bytes; done += piece) {
        const char *numbers = readable(net, result + done, piece = least(known->data.bytes - done, PINNED_BYTES));
        for (size_t j = 0; j < piece / width; j++) *sums++ += element(numbers, known->type, j);
    }
    return sums;
}

/* With `sums`, which start as zeros, the results are those of all the workers, added. */
static int run_check(handle *net, const check *test, double *sums, char *room)
{
    void *arguments[MOST_ARGUMENTS], *results[MOST_RESULTS];
    for (int i = 0; on_gpu(net) && i < test->output_count; i++) results[i] = carve(&room, test->answers[i].data.bytes);
    for (int i = 0; i < test->storage_count; i++)
        arguments[test->input_count + i] = on_gpu(net) ? results[i] : net->values + test->storage[i];
    for (int worker = 0; worker < test->workers; worker++) {
        char *rest = room;
        for (int i = 0; i < test->input_count; i++)
            arguments[i] = place_sample(net, &test->inputs[worker * test->input_count + i], &rest);
        set_work(net, test->work[2 * worker], test->work[2 * worker + 1]);
        if (test->code(&net->context, arguments, results))
            return fail(net, KERNEL, "%s: %s", test->name, describe(KERNEL));
        double *sum = sums;
        for (int i = 0; sums && i < test->output_count; i++) sum = add_result(net, &test->answers[i], results[i], sum);
    }
    if (queue_status(net)) return GPU;

    for (int i = 0; i < test->output_count; i++) {
        const answer *known = &test->answers[i];
        size_t width = dtype_bytes[known->type];
        const char *ours = results[i], *theirs = BLOB + known->data.offset;
        for (int64_t j = 0; j < count_of(known); j++) {
            int64_t k = j % (known->data.period / width);
            double got = sums ? *sums++ : element(ours, known->type, j), wanted = element(theirs, known->type, k);
            int same = sums ? got == wanted : !memcmp(ours + j * width, theirs + k * width, width);
            if (same || (isnan(got) && isnan(wanted))) continue;
            if (known->type > F16 || !(fabs(got - wanted) <= known->tolerance))
                return fail(net, WRONG_ANSWER,
                            "%s gives %.9g for '%.200s', where JAX gave %.9g and the tolerance is %.3g. Do not use "
                            "this library; report this.",
                            test->name, got, known->name, wanted, known->tolerance);
        }
    }
    return 0;
}

/* No check vector reaches the kernel that converts arrays. This takes doubles to floats, transposed, and back. */
static int check_moves(handle *net, char *room)
{
    const double given[] = {1 / 3., -2, 1e30, 4, 5, 6};
    char *floats = room + sizeof given;
    upload(&net->queue, room, (const char *)given, sizeof given);
    launch_move(&net->queue, (transfer){floats, room, F32, F64, 2, {{2, 4, 24}, {3, 8, 8}}}, 0);
    launch_move(&net->queue, (transfer){room, floats, F64, F32, 1, {{6, 8, 4}}}, 0);
    const double *found = (const double *)download(&net->queue, room, sizeof given);
    for (int i = 0; i < 6 && !queue_status(net); i++)
        if (found[i] != (float)given[i / 2 + i % 2 * 3])
            return fail(net, WRONG_ANSWER, "The GPU converts arrays wrongly. Do not use this library; report this.");
    return queue_status(net);
}

/* A GPU's memory for any one check's inputs and results. */
static char *make_room(queue *q, const check *test)
{
    size_t most = 2 * ALIGNMENT;
    for (; test->name; test++) {
        size_t bytes = 0;
        for (int i = 0; i < test->input_count; i++) bytes += aligned(test->inputs[i].bytes);
        for (int i = 0; i < test->output_count; i++) bytes += aligned(test->answers[i].data.bytes);
        if (bytes > most) most = bytes;
    }
    char *room = NULL;
    if (may_wait(q)) DRIVE(q, allocate, &room, most);
    return room;
}

static int run_checks(handle *net)
{
    const check *test = checks[target_of(net)];
    char *room = on_gpu(net) ? make_room(&net->queue, test) : NULL;
    float_mode host = enter_kernels();
    int status = room ? check_moves(net, room) : queue_status(net);
    for (; test->name && !status; test++) {
        size_t count = 0;
        for (int i = 0; (test->workers > 1 || room) && i < test->output_count; i++)
            count += count_of(&test->answers[i]);
        double *sums = count ? calloc(count, sizeof *sums) : NULL;
        status = count && !sums ? fail(net, MEMORY, "%s", describe(MEMORY)) : run_check(net, test, sums, room);
        free(sums);
    }
    leave_kernels(host);
    if (room) wait_for_stream(&net->queue), net->queue.gpu->driver.free(room);
    return status;
}
