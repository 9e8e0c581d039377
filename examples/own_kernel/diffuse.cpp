// One source for the CPU, CUDA and HIP: a stencil that calls the network at each point.
//
//     ./diffuse [WEIGHTS]     WEIGHTS is a file from net.flat_weights().tofile(...)
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "reaction_inline.h"

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#define GPU(call) hip##call
#elif defined(__CUDACC__)
#define GPU(call) cuda##call
#else
#define __host__
#define __device__
#endif

const int points = 1000, steps = 500;

__host__ __device__ inline void update(int i, const float *weights, const float *u, float *next) {
  float reaction;
  reaction_eval(weights, &u[i], &reaction);
  next[i] = u[i] + 0.2f * (u[i - 1] - 2 * u[i] + u[i + 1]) + 0.01f * reaction;
}

#ifdef GPU
static void check(GPU(Error_t) status) {
  if (status == GPU(Success)) return;
  fprintf(stderr, "%s\n", GPU(GetErrorString)(status));
  exit(1);
}

static void copy(float *to, const float *from, int count) {  // it waits for the kernels before it
  check(GPU(Memcpy)(to, from, count * sizeof(float), GPU(MemcpyDefault)));
}

static float *allocate(int count) {
  void *memory;
  check(GPU(Malloc)(&memory, count * sizeof(float)));
  return static_cast<float *>(memory);
}

__global__ void kernel(const float *weights, const float *u, float *next) {
  const int i = 1 + blockIdx.x * blockDim.x + threadIdx.x;
  if (i < points) update(i, weights, u, next);
}

static void step(const float *weights, const float *u, float *next) {
  kernel<<<(points + 127) / 128, 128>>>(weights, u, next);
  check(GPU(GetLastError)());
}
#else
static void copy(float *to, const float *from, int count) { memcpy(to, from, count * sizeof(float)); }

static float *allocate(int count) { return new float[count]; }

static void step(const float *weights, const float *u, float *next) {
  for (int i = 1; i < points; ++i) update(i, weights, u, next);
}
#endif

int main(int argc, char **argv) {
  const int count = REACTION_INLINE_WEIGHT_COUNT;
  float *weights = allocate(count), *u = allocate(points + 1), *next = allocate(points + 1);
  float later[count], field[points + 1];
  copy(weights, reaction_weights, count);
  if (argc > 1) {  // later weights, with no recompile
    FILE *file = fopen(argv[1], "rb");
    if (!file || fread(later, sizeof(float), count, file) != count || fgetc(file) != EOF) {
      fprintf(stderr, "%s is not a file of %d float32 weights\n", argv[1], count);
      return 1;
    }
    fclose(file);
    copy(weights, later, count);
  }

  for (int i = 0; i <= points; ++i) field[i] = 0.1f * sinf(6.2831853f * i / points);
  copy(u, field, points + 1);
  copy(next, field, points + 1);
  for (int n = 0; n < steps; ++n) {
    step(weights, u, next);
    std::swap(u, next);
  }
  copy(field, u, points + 1);
  printf("u(0.25) = %.4f, u(0.75) = %.4f\n", field[points / 4], field[3 * points / 4]);
}
