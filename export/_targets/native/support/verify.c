/* The self-test: every compiled function, on inputs for which JAX's answers are known. */

/* With `sums`, which start as zeros, the results are those of all the workers, added. */
static int run_check(handle *net, const check *test, double *sums)
{
    void *arguments[MOST_ARGUMENTS], *results[MOST_RESULTS];
    for (int worker = 0; worker < test->workers; worker++) {
        for (int i = 0; i < test->input_count; i++) arguments[i] = (char *)BLOB + test->inputs[worker * test->input_count + i];
        for (int i = 0; i < test->storage_count; i++) arguments[test->input_count + i] = net->values + test->storage[i];
        if (test->code(&net->context, arguments, results)) return fail(net, KERNEL, "%s: %s", test->name, describe(KERNEL));
        double *sum = sums;
        for (int i = 0; sums && i < test->output_count; i++)
            for (int64_t j = 0; j < test->answers[i].count; j++) *sum++ += element(results[i], test->answers[i].type, j);
    }

    for (int i = 0; i < test->output_count; i++) {
        const answer *known = &test->answers[i];
        size_t width = dtype_bytes[known->type];
        const char *ours = results[i], *theirs = BLOB + known->offset;
        for (int64_t j = 0; j < known->count; j++) {
            double got = sums ? *sums++ : element(ours, known->type, j), wanted = element(theirs, known->type, j);
            int same = sums ? got == wanted : !memcmp(ours + j * width, theirs + j * width, width);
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

static int run_checks(handle *net)
{
    int status = 0;
    float_mode host = enter_kernels();
    for (const check *test = checks; test->name && !status; test++) {
        size_t count = 0;
        for (int i = 0; test->workers > 1 && i < test->output_count; i++) count += test->answers[i].count;
        double *sums = count ? calloc(count, sizeof *sums) : NULL;
        status = count && !sums ? fail(net, MEMORY, "%s", describe(MEMORY)) : run_check(net, test, sums);
        free(sums);
    }
    leave_kernels(host);
    return status;
}
