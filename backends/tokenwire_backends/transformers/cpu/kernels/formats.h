// How weights and inputs are stored for a matrix product, and the product of one tile of each.
//
// A weight tile holds `kGroup` input features of `kPanel` output features, in the order in which
// the product reads them. A row's result never depends on which rows are multiplied with it.
#pragma once

#include "simd.h"

constexpr int kGroup = 64;
constexpr int kPanel = kVectors * kLanes;

using Group = Floats[kGroup / kLanes];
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
  static constexpr bool kHasHalves = sizeof(Stored) == 2;

  struct Weights {
    Stored values[kGroup][kPanel];
  };
  using Inputs = float[kGroup];

  static INLINE void pack(Group& weights, int column, Weights& tile) {
    for (int i = 0; i < kGroup; ++i) tile.values[i][column] = weights[i / kLanes][i % kLanes];
  }

  static INLINE void prepare(Group& values, Inputs& inputs) {
    std::memcpy(inputs, values, sizeof values);
  }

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
  static constexpr bool kHasHalves = false;

  struct Weights {
    Bfloat16 scales[kPanel];
    uint8_t values[kGroup / 4][kPanel][4];
  };
  struct Inputs {
    int8_t values[kGroup];
    float scale;
    int32_t offset;  // It cancels the weights' zero point.
  };

  static INLINE void pack(Group& weights, int column, Weights& tile) {
    rotate(weights);
    Ints largest = {};
    UNROLL for (Floats vector : weights) largest = maximum(largest, magnitude(vector));
    // The scale is rounded up to what is stored, so that no weight is out of range.
    const float scale = ((Floats)(((Ints)scale_for(largest) + 0xffff) & ~0xffff))[0];
    // Each of the two rotations has multiplied the product by the root of `kGroup`.
    tile.scales[column] = scale / kGroup;
    uint8_t bytes[kGroup];
    quantize(weights, scale, kZeroPoint, bytes);
    for (int i = 0; i < kGroup; i += 4) std::memcpy(tile.values[i / 4][column], &bytes[i], 4);
  }

  static INLINE void prepare(Group& values, Inputs& inputs) {
    rotate(values);
    // Two neighbours add up to at most 128 once they are rounded, so `add_dot4` cannot saturate.
    // Every CPU keeps this rule, and so gives the same integers.
    Ints largest = {};
    UNROLL for (Floats vector : values) {
      const Floats pairs = vector + swap_lanes<1>(vector);
      largest = maximum(largest, maximum(magnitude(vector), magnitude(pairs)));
    }
    inputs.scale = scale_for(largest)[0];
    inputs.offset = -kZeroPoint * quantize(values, inputs.scale, 0, inputs.values);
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
  // The fast Walsh-Hadamard transform: butterflies within each vector, and then between vectors.
  static INLINE void rotate(Group& values) {
    UNROLL for (Floats& vector : values) vector = butterflies(vector);
    UNROLL for (int distance = 1; distance < kGroup / kLanes; distance *= 2) {
      UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
        if (i & distance) continue;
        const Floats low = values[i], high = values[i + distance];
        values[i] = low + high, values[i + distance] = low - high;
      }
    }
  }

  template <int Distance = 1>
  static INLINE Floats butterflies(Floats vector) {
    if constexpr (Distance == kLanes) {
      return vector;
    } else {
      Floats signs;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & Distance ? -1 : 1;
      return butterflies<2 * Distance>(swap_lanes<Distance>(vector) + signs * vector);
    }
  }

  // The bits of positive floats are ordered as the floats are, and a NaN's are the largest.
  static INLINE Ints magnitude(Floats vector) { return (Ints)vector & 0x7fffffff; }

  static INLINE Ints maximum(Ints a, Ints b) { return a > b ? a : b; }

  static INLINE Floats scale_for(Ints magnitudes) {
    return (Floats)reduce(magnitudes, [](Ints a, Ints b) { return maximum(a, b); }) * (1 / 127.f);
  }

  // Writes the rounded values as bytes, and returns their sum.
  static INLINE int quantize(const Group& values, float scale, int zero_point, void* bytes) {
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    Ints sums = {};
    UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
      const Ints rounded = (Ints)(values[i] * inverse + 12582912.f) - 0x4b400000;
      const Bytes narrow = __builtin_convertvector(rounded + zero_point, Bytes);
      std::memcpy(static_cast<char*>(bytes) + i * kLanes, &narrow, kLanes);
      sums += rounded;
    }
    return reduce(sums, [](Ints a, Ints b) { return a + b; })[0];
  }
};
