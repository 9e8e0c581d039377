/* Loops over points: through the inline headers, and with the forward pass written by hand in each usual way.
 * All take their weights by pointer, in the headers' layout: each layer's bias, and then its kernel. */
#include "eddy_inline.h"
#include "pointwise_inline.h"

#define LOOP(name, row, inputs, outputs)                                                     \
  void name(long n, const float *restrict w, const float *restrict x, float *restrict y) {   \
    for (long i = 0; i < n; ++i) row(w, x + inputs * i, y + outputs * i);                    \
  }
#define ROW static inline __attribute__((always_inline)) void

/* The header's own approximation, as a host that wants both speed and accuracy would write it. */
static inline float rational_tanh(float x) {
  x = x > 8.7f ? 8.7f : x < -8.7f ? -8.7f : x;
  const float z = x * x;
  return x * (1 + z * (0.13403215f + z * (3.5219386e-3f + z * (2.1043757e-5f + z * 1.3962077e-8f)))) /
         (1 + z * (0.46736538f + z * (2.5977224e-2f + z * (3.3287567e-4f + z * 8.0238925e-7f))));
}

#define POINTWISE(name, tanh)                                                  \
  ROW name(const float *restrict w, const float *restrict x, float *restrict y) { \
    float sum = w[8];                                                          \
    for (int j = 0; j < 4; ++j) sum += w[9 + j] * tanh(w[4 + j] * x[0] + w[j]); \
    y[0] = sum;                                                                \
  }
POINTWISE(with_libm, tanhf)
POINTWISE(with_rational, rational_tanh)

ROW by_rows(const float *restrict w, const float *restrict x, float *restrict y) {
  float h[20], out[3];
  for (int j = 0; j < 20; ++j) h[j] = w[j];
  for (int i = 0; i < 27; ++i)
    for (int j = 0; j < 20; ++j) h[j] += x[i] * w[20 + 20 * i + j];
  for (int j = 0; j < 20; ++j) h[j] = h[j] > 0 ? h[j] : 0;
  for (int k = 0; k < 3; ++k) out[k] = w[560 + k];
  for (int j = 0; j < 20; ++j)
    for (int k = 0; k < 3; ++k) out[k] += h[j] * w[563 + 3 * j + k];
  for (int k = 0; k < 3; ++k) y[k] = out[k];
}

ROW by_sums(const float *restrict w, const float *restrict x, float *restrict y) {
  float h[20];
  for (int j = 0; j < 20; ++j) {
    float sum = w[j];
    for (int i = 0; i < 27; ++i) sum += x[i] * w[20 + 20 * i + j];
    h[j] = sum > 0 ? sum : 0;
  }
  for (int k = 0; k < 3; ++k) {
    float sum = w[560 + k];
    for (int j = 0; j < 20; ++j) sum += h[j] * w[563 + 3 * j + k];
    y[k] = sum;
  }
}

LOOP(pointwise_header, pointwise_eval, 1, 1)
LOOP(pointwise_libm, with_libm, 1, 1)
LOOP(pointwise_rational, with_rational, 1, 1)
LOOP(eddy_header, eddy_eval, 27, 3)
LOOP(eddy_rows, by_rows, 27, 3)
LOOP(eddy_sums, by_sums, 27, 3)
