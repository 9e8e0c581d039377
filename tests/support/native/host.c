/* Uses two libraries as a simulation would, rightly and wrongly. It is C99 and C++. `host CALLS STEPS` prints how many
   allocations and how many kilobytes of resident memory those took. Link it with --wrap for malloc and calloc. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "closure.h"
#include "learner.h"

#define EXPECT(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

enum { ROWS = 301, THREADS = 3 };

static float x[ROWS * 5], y[ROWS * 4], expected[ROWS * 4];
static long allocations, allocations_left = -1;

#ifdef __cplusplus
extern "C" {
#endif
void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
static int may_allocate(void) { return __atomic_fetch_add(&allocations, 1, __ATOMIC_RELAXED) != allocations_left; }
void *__wrap_malloc(size_t size) { return may_allocate() ? __real_malloc(size) : NULL; }
void *__wrap_calloc(size_t count, size_t size) { return may_allocate() ? __real_calloc(count, size) : NULL; }
#ifdef __cplusplus
}
#endif

static long resident_kilobytes(void)
{
    long size, pages;
    FILE *file = fopen("/proc/self/statm", "r");
    EXPECT(file && fscanf(file, "%ld %ld", &size, &pages) == 2);
    fclose(file);
    return 4 * pages;
}

static void null_handles(void)
{
    closure_t *other;
    int64_t count;
    EXPECT(closure_open(NULL) == CLOSURE_ERROR_HANDLE);
    EXPECT(closure_share(NULL, &other) == CLOSURE_ERROR_HANDLE && !other);
    EXPECT(closure_predict(NULL, 1, x, y) == CLOSURE_ERROR_HANDLE);
    EXPECT(closure_verify(NULL) == CLOSURE_ERROR_HANDLE);
    EXPECT(closure_save(NULL, "never") == CLOSURE_ERROR_HANDLE &&
           closure_restore(NULL, "never") == CLOSURE_ERROR_HANDLE);
    EXPECT(closure_state_size(NULL, "name", &count) == CLOSURE_ERROR_HANDLE);
    EXPECT(learner_step(NULL, 1, x, y, NULL) == LEARNER_ERROR_HANDLE);
    EXPECT(closure_close(NULL) == 0);
    EXPECT(strstr(closure_message(CLOSURE_ERROR_HANDLE), "null") && strstr(closure_detail(NULL), "null"));
    EXPECT(*closure_message(-1) && *closure_message(1000));
}

static void no_memory(void)
{
    closure_t *net = NULL;
    for (int failing = 0; !net; failing++) {
        allocations_left = allocations + failing;
        int status = closure_open(&net);
        EXPECT(net ? failing > 0 && !status : status == CLOSURE_ERROR_MEMORY);
    }
    allocations_left = -1;
    closure_close(net);
}

/* Arrays of exactly the right size, at every alignment, so that a checker sees any byte beyond them. */
static void exact_arrays(closure_t *net)
{
    static const int counts[] = {1, 3, 16, 17, 128, ROWS};
    for (int i = 0; i < 6; i++) {
        size_t rows = counts[i], shift = i;
        char *in = (char *)malloc(shift + rows * 20), *out = (char *)malloc(shift + rows * 16);
        memcpy(in + shift, x, rows * 20);
        EXPECT(!closure_predict(net, rows, (float *)(in + shift), (float *)(out + shift)));
        EXPECT(!memcmp(out + shift, expected, rows * 16));
        free(in), free(out);

        double *columns = (double *)malloc(rows * 5 * sizeof(double)),
               *results = (double *)malloc(rows * 4 * sizeof(double));
        for (size_t j = 0; j < rows * 5; j++) columns[j / 5 + rows * (j % 5)] = x[j];
        closure_array_t a = {columns, CLOSURE_DOUBLE, {1, (int64_t)rows}},
                        b = {results, CLOSURE_DOUBLE, {1, (int64_t)rows}};
        EXPECT(!closure_predict_strided(net, rows, &a, &b));
        for (size_t j = 0; j < rows * 4; j++) EXPECT(results[j / 4 + rows * (j % 4)] == expected[j]);
        free(columns), free(results);
    }
}

static void *work(void *net)
{
    closure_t *mine;
    EXPECT(!closure_share((closure_t *)net, &mine));
    for (int round = 0; round < 5; round++) exact_arrays(mine);
    closure_close(mine);
    return NULL;
}

/* A copy of a closed handle stays closed, even when another takes its place. */
static void closed_copies(void)
{
    closure_t *copy, *next, *other;
    EXPECT(!closure_open(&copy) && !closure_close(copy) && !closure_open(&next));
    EXPECT(closure_predict(copy, 1, x, y) == CLOSURE_ERROR_HANDLE && strstr(closure_detail(copy), "closed"));
    EXPECT(closure_share(copy, &other) == CLOSURE_ERROR_HANDLE && closure_close(copy) == CLOSURE_ERROR_HANDLE);
    EXPECT(!closure_predict(next, 1, x, y) && !closure_close(next));
}

static void overlapping_arrays(closure_t *net)
{
    static float memory[ROWS * 5 + 5];
    memcpy(memory, x, sizeof x);
    allocations_left = allocations;
    EXPECT(closure_predict(net, ROWS, memory, memory + 5) == CLOSURE_ERROR_MEMORY);
    allocations_left = -1;
    EXPECT(!closure_predict(net, ROWS, memory, memory + 5) && !memcmp(memory + 5, expected, sizeof expected));
}

/* Traps, flags and rounding are the host's own, before and after. */
static void floating_point(closure_t *net)
{
    double huge[5] = {1e300, -1e300, 1e-300, 0, 0}, result[4];
    const int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW;
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(traps);
    fesetround(FE_UPWARD);
    EXPECT(!closure_predict_double(net, 1, huge, result) && !closure_verify(net));
    EXPECT(!closure_predict(net, ROWS, x, y) && !memcmp(y, expected, sizeof y));
    EXPECT(!fetestexcept(FE_ALL_EXCEPT));
    volatile double one = 1, tiny = 1e-310;
    EXPECT(one + tiny > one && tiny / 2 > 0);
    fesetround(FE_TONEAREST);
    fedisableexcept(traps);
}

/* Every start of a checkpoint, and a change to each of its bytes, is refused or changes nothing. */
static void damaged_checkpoints(closure_t *net)
{
    static char good[CLOSURE_CHECKPOINT_BYTES], after[CLOSURE_CHECKPOINT_BYTES];
    EXPECT(closure_save_buffer(net, good, sizeof good - 1) == CLOSURE_ERROR_SHAPE);
    EXPECT(!closure_save_buffer(net, good, sizeof good));
    for (size_t size = 0; size < sizeof good; size++) {
        char *part = (char *)memcpy(malloc(size + 1), good, size),
             *changed = (char *)memcpy(malloc(sizeof good), good, sizeof good);
        EXPECT(closure_restore_buffer(net, part, size) == CLOSURE_ERROR_DAMAGED);
        changed[size] = "\"\\9}[,"[size % 7];
        int status = closure_restore_buffer(net, changed, sizeof good);
        EXPECT(!status || status == CLOSURE_ERROR_DAMAGED || status == CLOSURE_ERROR_FOREIGN);
        EXPECT(!closure_save_buffer(net, after, sizeof after) && !memcmp(good, after, sizeof good));
        free(part), free(changed);
    }
}

static void soak(closure_t *net, learner_t *trainee, long calls, long steps)
{
    static float gradient[LEARNER_GRADIENT_SIZE];
    double losses[LEARNER_LOSS_COUNT];
    int32_t count;
    for (long i = 0; i < calls; i++) EXPECT(!closure_predict(net, 1 + i % 20, x, y));
    for (long i = 0; i < steps; i += 2) {
        EXPECT(!learner_step(trainee, 1 + i % 50, x, expected, losses));
        EXPECT(!learner_gradient(trainee, 1 + i % 50, x, expected, gradient, &count));
        EXPECT(!learner_apply(trainee, gradient, count));
    }
}

int main(int argc, char **argv)
{
    closure_t *net;
    learner_t *trainee;
    EXPECT(argc == 3 && !closure_open(&net) && !learner_open(&trainee));
    for (int i = 0; i < ROWS * 5; i++) x[i] = (float)sin(i);
    EXPECT(!closure_predict(net, ROWS, x, expected) && !learner_verify(trainee));

    null_handles();
    no_memory();
    closed_copies();
    overlapping_arrays(net);
    exact_arrays(net);
    if (!getenv("UNDER_VALGRIND")) floating_point(net); /* which models neither traps nor rounding */
    damaged_checkpoints(net);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) EXPECT(!pthread_create(threads + i, NULL, work, net));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    soak(net, trainee, 100, 100);
    resident_kilobytes();
    long memory = resident_kilobytes(), before = allocations;
    soak(net, trainee, atol(argv[1]), atol(argv[2]));
    printf("%ld %ld\n", allocations - before, resident_kilobytes() - memory);

    EXPECT(!learner_save(trainee, "trained.safetensors") && !closure_restore(net, "trained.safetensors"));
    return closure_close(net) | learner_close(trainee);
}
