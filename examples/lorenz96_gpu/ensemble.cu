// The solver's kernels and the network share a stream. One time step is captured as a graph, and then replayed.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "closure.h"

#ifndef DEVICE
#include <cuda_runtime.h>
#define DEVICE "cuda"
#endif

const int K = 8, members = 128, n = K * members, steps = 100;
const double F = 18, dt = 0.005;

// next = start + h * (the tendency at X), where U is what the fast variables do to X
__global__ void advance(double *next, const double *start, double h, const double *X, const double *U) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, k = i % K;
  const double *ring = X + i - k;
  next[i] = start[i] + h * (ring[(k + K - 1) % K] * (ring[(k + 1) % K] - ring[(k + K - 2) % K]) - X[i] + F - U[i]);
}

static void stop(const char *message) { fprintf(stderr, "%s\n", message), exit(1); }
static void check(cudaError_t error) { if (error) stop(cudaGetErrorString(error)); }

int main() {
  std::vector<double> host(n);
  for (int i = 0; i < n; ++i) host[i] = 3 + 5 * sin((i + 1.0) * (i + 1.0));
  double *X;
  cudaStream_t stream;
  check(cudaMalloc(&X, 3 * n * sizeof(double)));
  check(cudaStreamCreate(&stream));
  check(cudaMemcpy(X, host.data(), n * sizeof(double), cudaMemcpyHostToDevice));
  double *half = X + n, *U = X + 2 * n;

  closure_t *net;
  if (int status = closure_open_on(&net, DEVICE)) stop(closure_message(status));
  closure_set_stream(net, stream);

  cudaGraph_t graph;
  cudaGraphExec_t step;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  if (closure_predict_double(net, n, X, U)) stop(closure_detail(net));  // doubles, around a float32 network
  advance<<<n / 128, 128, 0, stream>>>(half, X, dt / 2, X, U);
  if (closure_predict_double(net, n, half, U)) stop(closure_detail(net));
  advance<<<n / 128, 128, 0, stream>>>(X, X, dt, half, U);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&step, graph, nullptr, nullptr, 0));
  for (int i = 0; i < steps; ++i) check(cudaGraphLaunch(step, stream));

  check(cudaMemcpy(host.data(), X, n * sizeof(double), cudaMemcpyDeviceToHost));
  double mean = 0, square = 0;
  for (double x : host) mean += x / n, square += x * x / n;
  printf("mean %.4f, deviation %.4f\n", mean, sqrt(square - mean * mean));
  return closure_close(net);
}
