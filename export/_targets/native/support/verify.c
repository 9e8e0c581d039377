/* The self-test: every compiled function, on inputs for which JAX's answers are known. */

static int run_check(handle *net, const check *test)
{
    void *arguments[MOST_ARGUMENTS], *results[MOST_RESULTS];
    for (int i = 0; i < test->input_count; i++) arguments[i] = (char *)BLOB + test->inputs[i];
    for (int i = 0; i < test->storage_count; i++) arguments[test->input_count + i] = net->values + test->storage[i];
    if (test->code(&net->context, arguments, results)) return fail(net, KERNEL, "%s: %s", test->name, describe(KERNEL));

    for (int i = 0; i < test->output_count; i++) {
        const answer *known = &test->answers[i];
        size_t width = dtype_bytes[known->type];
        const char *ours = results[i], *theirs = BLOB + known->offset;
        for (int64_t j = 0; j < known->count; j++) {
            double got = element(ours, known->type, j), wanted = element(theirs, known->type, j);
            if (!memcmp(ours + j * width, theirs + j * width, width) || (isnan(got) && isnan(wanted))) continue;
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
    if (!net) return HANDLE_MISSING;
    int status = 0;
    float_mode host = enter_kernels();
    for (const check *test = checks; test->name && !status; test++) status = run_check(net, test);
    leave_kernels(host);
    return status;
}
