/* Uses two libraries on a GPU as a simulation would, rightly and wrongly, and compares them with their CPU code.
   `gpu_host MAKER CALLS STEPS` ends with so many calls, and prints the kilobytes of resident memory that they took. */
#define _GNU_SOURCE
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "closure.h"
#include "device.h"
#include "learner.h"

#define EXPECT(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

enum { ROWS = 301, THREADS = 3 };

static const char *maker;
static float x[ROWS * 5], expected[ROWS * 4], y[ROWS * 4], *x_there, *labels_there;

static int is_near(const float *found, const float *wanted, int count)
{
    for (int i = 0; i < count; i++)
        if (!(fabsf(found[i] - wanted[i]) <= 1e-4f * (1 + fabsf(wanted[i])))) return 0;
    return 1;
}

static int holds(const void *there, const float *wanted, int count)
{
    float found[ROWS * 4];
    device_get(found, there, count * sizeof(float));
    return is_near(found, wanted, count);
}

/* Arrays of exactly the right size, at every alignment of their numbers. */
static void exact_arrays(closure_t *net)
{
    static const int counts[] = {1, 3, 16, 17, 128, ROWS};
    for (int i = 0; i < 6; i++) {
        int rows = counts[i];
        float *in = device_new((i + rows * 5) * sizeof(float)), *out = device_new((i + rows * 4) * sizeof(float));
        device_put(in + i, x, rows * 5 * sizeof(float));
        EXPECT(!closure_predict(net, rows, in + i, out + i) && !closure_wait(net) && holds(out + i, expected, rows * 4));
        device_free(in), device_free(out);

        double columns[ROWS * 5], results[ROWS * 4];
        for (int j = 0; j < rows * 5; j++) columns[j / 5 + rows * (j % 5)] = x[j];
        closure_array_t a = {device_new(rows * 5 * sizeof(double)), CLOSURE_DOUBLE, {1, rows}},
                        b = {device_new(rows * 4 * sizeof(double)), CLOSURE_DOUBLE, {1, rows}};
        device_put((void *)a.data, columns, rows * 5 * sizeof(double));
        EXPECT(!closure_predict_strided(net, rows, &a, &b) && !closure_wait(net));
        device_get(results, b.data, rows * 4 * sizeof(double));
        for (int j = 0; j < rows * 4; j++) EXPECT(fabs(results[j / 4 + rows * (j % 4)] - expected[j]) < 1e-4);
        device_free((void *)a.data), device_free((void *)b.data);
    }
}

/* An input of the host's may be changed as soon as the call returns, and an output is ready then. */
static void other_memory(closure_t *net)
{
    float *pinned = device_pinned(sizeof x), *managed = device_managed(sizeof x + sizeof y), *out = device_new(sizeof y);
    EXPECT(!closure_predict(net, ROWS, x, memset(y, 0, sizeof y)) && is_near(y, expected, ROWS * 4));
    EXPECT(!closure_predict(net, ROWS, x_there, pinned) && is_near(pinned, expected, ROWS * 4));
    EXPECT(!closure_predict(net, ROWS, memcpy(pinned, x, sizeof x), out));
    memset(pinned, 0, sizeof x);
    EXPECT(holds(out, expected, ROWS * 4));
    EXPECT(!closure_predict(net, ROWS, memcpy(managed, x, sizeof x), managed + ROWS * 5) && !closure_wait(net));
    EXPECT(is_near(managed + ROWS * 5, expected, ROWS * 4));
    EXPECT(closure_predict(net, 1, (float *)((char *)x_there + 2), out) == CLOSURE_ERROR_ARGUMENT);
    EXPECT(closure_save_buffer(net, out, CLOSURE_CHECKPOINT_BYTES) == CLOSURE_ERROR_ARGUMENT);
    device_free(managed), device_free(out);
}

/* A graph sees later weights. A call that it cannot hold is refused, and does not spoil the capture. */
static void graphs(void)
{
    learner_t *net;
    float *out = device_new(sizeof y), now[ROWS * 4];
    void *stream = device_stream();
    EXPECT(!learner_open_on(&net, maker));
    device_begin_capture(stream);
    EXPECT(!learner_set_stream(net, stream) && !learner_predict(net, ROWS, x_there, out));
    EXPECT(learner_predict(net, ROWS, x, out) == LEARNER_ERROR_CAPTURE && learner_wait(net) == LEARNER_ERROR_CAPTURE);
    EXPECT(learner_step(net, ROWS, x_there, labels_there, NULL) == LEARNER_ERROR_CAPTURE);
    void *graph = device_end_capture(stream);
    for (int round = 0; round < 3; round++) {
        device_replay(graph, stream);
        EXPECT(!learner_predict(net, ROWS, x_there, now) && holds(out, now, ROWS * 4));
        EXPECT(is_near(now, expected, ROWS * 4) == !round);
        EXPECT(!learner_step(net, ROWS, x_there, labels_there, NULL));
    }
    device_destroy_stream(stream);
    EXPECT(!learner_close(net));
    device_free(out);
}

/* A handle's work stays in order from one stream to the next, and handles on two streams see each other's changes. */
static void streams(void)
{
    learner_t *net, *other;
    const float bias[4] = {1, 2, 3, 4}, none[4] = {0};
    float *out = device_new(sizeof y), shifted[4];
    void *first = device_stream(), *second = device_stream();
    for (int i = 0; i < 4; i++) shifted[i] = expected[i] + bias[i];
    EXPECT(!learner_open_on(&net, maker) && !learner_set_stream(net, first));
    EXPECT(!learner_set_state_float(net, "params/layers/2/bias", bias, 4));
    device_destroy_stream(first);
    EXPECT(!learner_set_stream(net, second) && !learner_predict(net, 1, x_there, y) && is_near(y, shifted, 4));

    EXPECT(!learner_share(net, &other) && !learner_set_stream(other, device_stream()));
    EXPECT(!learner_predict(other, 1, x_there, out) && !learner_set_state_float(net, "params/layers/2/bias", none, 4));
    EXPECT(!learner_predict(other, 1, x_there, y) && is_near(y, expected, 4) && holds(out, shifted, 4));
    EXPECT(!learner_close(net) && !learner_close(other));
    device_free(out);
}

static void *work(void *net)
{
    closure_t *mine;
    EXPECT(!closure_share(net, &mine)); /* on a thread that has no current GPU */
    device_select(0);
    EXPECT(!closure_set_stream(mine, device_stream()));
    exact_arrays(mine);
    EXPECT(!closure_close(mine));
    return NULL;
}

static void floating_point(closure_t *net)
{
    double huge[5] = {1e300, -1e300, 1e-300, 0, 0}, result[4];
    const int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW;
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(traps);
    EXPECT(!closure_predict_double(net, 1, huge, result) && !closure_verify(net) && !fetestexcept(FE_ALL_EXCEPT));
    fedisableexcept(traps);
}

/* Half of the steps leave their gradient and its count on the GPU. Then each side goes on from the other's checkpoint. */
static void training(void)
{
    static char checkpoint[LEARNER_CHECKPOINT_BYTES];
    learner_t *gpu, *cpu;
    float *gradient = device_new(LEARNER_GRADIENT_SIZE * sizeof(float));
    int32_t *count_there = device_new(sizeof(int32_t)), count;
    double theirs[LEARNER_LOSS_COUNT], ours[LEARNER_LOSS_COUNT];
    EXPECT(!learner_open_on(&gpu, maker) && !learner_open_on(&cpu, "cpu"));
    for (int step = 0; step < 12; step++) {
        int rows = ROWS - 20 * step;
        EXPECT(!learner_step(cpu, rows, x, x, theirs));
        if (step % 2) {
            EXPECT(!learner_step(gpu, rows, x_there, labels_there, ours) && fabs(ours[0] / theirs[0] - 1) < 1e-4);
        } else {
            EXPECT(!learner_gradient(gpu, rows, x_there, labels_there, gradient, count_there));
            device_get(&count, count_there, sizeof count);
            EXPECT(count == rows && !learner_apply(gpu, gradient, count));
        }
        if (step % 4 == 2) {
            EXPECT(!learner_save_buffer(step == 6 ? cpu : gpu, checkpoint, sizeof checkpoint));
            EXPECT(!learner_restore_buffer(step == 6 ? gpu : cpu, checkpoint, sizeof checkpoint));
        }
    }
    EXPECT(!learner_get_state(gpu, "training/step", ours, 1) && *ours == 12);
    EXPECT(!learner_close(gpu) && !learner_close(cpu));
    device_free(gradient), device_free(count_there);
}

static long resident_kilobytes(void)
{
    long size, pages;
    FILE *file = fopen("/proc/self/statm", "r");
    EXPECT(file && fscanf(file, "%ld %ld", &size, &pages) == 2);
    fclose(file);
    return 4 * pages;
}

static void soak(closure_t *net, learner_t *trainee, float *out, long calls, long steps)
{
    for (long i = 0; i < calls; i++) EXPECT(!closure_predict(net, 1 + i % 20, x_there, out) && (i % 100 || !closure_wait(net)));
    for (long i = 0; i < steps; i++) EXPECT(!learner_step(trainee, 1 + i % 50, i % 2 ? x : x_there, labels_there, NULL));
}

int main(int argc, char **argv)
{
    closure_t *net;
    learner_t *trainee;
    EXPECT(argc == 4 && !closure_open(&net));
    for (int i = 0; i < ROWS * 5; i++) x[i] = (float)sin(i);
    EXPECT(!closure_predict(net, ROWS, x, expected) && !closure_close(net));

    device_start(maker = argv[1]);
    device_put(x_there = device_new(sizeof x), x, sizeof x);
    device_put(labels_there = device_new(sizeof y), x, sizeof y);
    EXPECT(!closure_open_on(&net, maker) && !learner_open_on(&trainee, maker));
    exact_arrays(net);
    other_memory(net);
    graphs();
    streams();
    floating_point(net);
    training();
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) EXPECT(!pthread_create(threads + i, NULL, work, net));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    float *out = device_new(sizeof y);
    soak(net, trainee, out, 300, 100);
    resident_kilobytes();
    long memory = resident_kilobytes();
    soak(net, trainee, out, atol(argv[2]), atol(argv[3]));
    printf("%ld\n", resident_kilobytes() - memory);
    EXPECT(device_current() == 0 && !device_last_error());
    return closure_close(net) | learner_close(trainee);
}
