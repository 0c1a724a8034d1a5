// How weights and inputs are stored for a matrix product, and the product of one tile of each.
//
// A weight tile holds `kGroup` input features of `kPanel` output features, in the order in which
// the product reads them. A row's result never depends on which rows are multiplied with it.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

constexpr int kGroup = 64;
constexpr int kPanel = kVectors * kLanes;

using Group = float[kGroup];
using Sums = Floats[kVectors];

// Fetches a later tile while this one is multiplied, so that memory and arithmetic overlap.
struct Prefetcher {
  const char* next;
  int step;

  INLINE void advance() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

// Weights are stored as `Stored`, and all arithmetic is in float32.
template <class Stored>
struct FloatFormat {
  static constexpr int kRows = kFloatRows, kLoads = kGroup * kVectors;

  struct Weights {
    Stored values[kGroup][kPanel];
  };
  using Inputs = Group;

  static void pack(Group& weights, int column, Weights& tile) {
    for (int i = 0; i < kGroup; ++i) tile.values[i][column] = weights[i];
  }

  static void prepare(Group& values, Inputs& inputs) { std::copy_n(values, kGroup, inputs); }

  template <int Count>
  static INLINE void multiply(const Weights& tile, const Inputs* inputs, Sums* totals,
                              Prefetcher& ahead) {
    Floats sums[Count][kVectors] = {};
    const auto input = [&](int row, int i) { return inputs[row][i]; };
    accumulate(sums, kGroup, input, [&](int i, int column) {
      ahead.advance();
      return widen(&tile.values[i][column * kLanes]);
    });
    UNROLL for (int row = 0; row < Count; ++row) {
      UNROLL for (int column = 0; column < kVectors; ++column) {
        totals[row][column] += sums[row][column];
      }
    }
  }
};

// Weights and inputs both have 8 bits, with a scale for each group. Both are first rotated by one
// Hadamard matrix, which leaves their product as it is and spreads an outlier over its group.
struct Int8Format {
  static constexpr int kRows = 4, kLoads = kGroup / 4 * kVectors, kZeroPoint = 128;

  struct Weights {
    Bfloat16 scales[kPanel];
    uint8_t values[kGroup / 4][kPanel][4];
  };
  struct Inputs {
    int8_t values[kGroup];
    float scale;
    int32_t offset;  // It cancels the weights' zero point.
  };

  static void pack(Group& weights, int column, Weights& tile) {
    rotate(weights);
    // The scale is rounded up to what is stored, so that no weight is out of range.
    const uint32_t bits = __builtin_bit_cast(uint32_t, largest(weights) / 127);
    const float scale = __builtin_bit_cast(float, (bits + 0xffff) & 0xffff0000);
    // Each of the two rotations has multiplied the product by the root of `kGroup`.
    tile.scales[column] = scale / kGroup;
    uint8_t bytes[kGroup];
    const float inverse = scale > 0 ? 1 / scale : 0;
    for (int i = 0; i < kGroup; ++i) bytes[i] = int(std::rint(weights[i] * inverse)) + kZeroPoint;
    for (int i = 0; i < kGroup; i += 4) std::memcpy(tile.values[i / 4][column], &bytes[i], 4);
  }

  static void prepare(Group& values, Inputs& inputs) {
    rotate(values);
    // Two neighbours add up to at most 128 once they are rounded, so `add_dot4` cannot saturate.
    // Every CPU keeps this rule, and so gives the same integers.
    float pairs[kGroup / 2];
    for (int i = 0; i < kGroup / 2; ++i) pairs[i] = values[2 * i] + values[2 * i + 1];
    inputs.scale = std::max(largest(values), largest(pairs)) / 127;
    const float inverse = inputs.scale > 0 ? 1 / inputs.scale : 0;
    int sum = 0;
    for (int i = 0; i < kGroup; ++i) {
      const int value = int(std::rint(values[i] * inverse));
      inputs.values[i] = value;
      sum += value;
    }
    inputs.offset = -kZeroPoint * sum;
  }

  template <int Count>
  static INLINE void multiply(const Weights& tile, const Inputs* inputs, Sums* totals,
                              Prefetcher& ahead) {
    Ints sums[Count][kVectors];
    UNROLL for (int row = 0; row < Count; ++row) {
      UNROLL for (Ints& sum : sums[row]) sum = Ints{} + inputs[row].offset;
    }
#pragma GCC unroll 1
    for (int i = 0; i < kGroup / 4; ++i) {
      Ints weights[kVectors];
      UNROLL for (int column = 0; column < kVectors; ++column) {
        ahead.advance();
        weights[column] = load<Ints>(tile.values[i][column * kLanes]);
      }
      UNROLL for (int row = 0; row < Count; ++row) {
        const Ints four = Ints{} + load<int32_t>(&inputs[row].values[4 * i]);
        UNROLL for (int column = 0; column < kVectors; ++column) {
          sums[row][column] = add_dot4(sums[row][column], weights[column], four);
        }
      }
    }
    UNROLL for (int column = 0; column < kVectors; ++column) {
      const Floats scales = widen(&tile.scales[column * kLanes]);
      UNROLL for (int row = 0; row < Count; ++row) {
        const Floats products = __builtin_convertvector(sums[row][column], Floats);
        totals[row][column] += products * scales * inputs[row].scale;
      }
    }
  }

 private:
  // The Walsh-Hadamard transform, in the form whose six passes are all alike.
  static INLINE void rotate(Group& values) {
    UNROLL for (int pass = 0; pass < 6; ++pass) {
      Group next;
#pragma omp simd
      for (int i = 0; i < kGroup / 2; ++i) {
        next[i] = values[2 * i] + values[2 * i + 1];
        next[i + kGroup / 2] = values[2 * i] - values[2 * i + 1];
      }
      std::memcpy(values, next, sizeof next);
    }
  }

  template <int Size>
  static INLINE float largest(const float (&values)[Size]) {
    // The bits of positive floats are ordered as the floats are, and a NaN's are the largest.
    uint32_t bits = 0;
    for (float value : values) {
      bits = std::max(bits, __builtin_bit_cast(uint32_t, std::fabs(value)));
    }
    return __builtin_bit_cast(float, bits);
  }
};
