// All that the code generated for a model needs: its operands, and math that a compiler vectorizes.
#pragma once

#include <math.h>
#include <stdint.h>

// One row of floats for each token of a batch. A constant has a stride of 0.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

// Returns e^x within 2 units in the last place. x is clamped so that no later product is denormal.
inline float exponential(float x) {
  x = x < -60.f ? -60.f : x > 60.f ? 60.f : x;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  const float shifted = x * 1.44269504f + 12582912.f;
  const float n = shifted - 12582912.f;
  // ln 2 is split in two, so that the first product is exact.
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1 / 5040.f;
  series = series * r + 1 / 720.f;
  series = series * r + 1 / 120.f;
  series = series * r + 1 / 24.f;
  series = series * r + 1 / 6.f;
  series = (series * r + 0.5f) * r * r + r + 1.f;
  return series * __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, shifted) + 127) << 23);
}

inline float logistic(float x) { return 1.f / (1.f + exponential(-x)); }

inline float hyperbolic_tangent(float x) { return 2.f * logistic(2.f * x) - 1.f; }

inline float gelu_tanh(float x) { return x * logistic(1.59576912f * (x + 0.044715f * x * x * x)); }

// erfc is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
inline float gelu(float x) {
  const float z = fabsf(x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
  const float series =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * series * exponential(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}
