// The convolution and the recurrence of a mixer, which update each sequence's state in place.
// A span is a whole segment here, and its table has one entry: the sequence's slot.
#pragma once

#include <vector>

#include "step.h"

// A causal convolution of each channel with itself.
struct Convolution {
  Rows input, output;
  float* states;  // States are [slot][tap][channel], and hold the last inputs, oldest first.
  const float* weights;  // Weights are [tap][channel].
  const float* bias;
  int32_t channels, taps;
};

constexpr int kChannelsPerTask = 512;

inline void convolve(const Convolution& layer, const Batch& batch, int, Tasks& tasks) {
  const int channels = layer.channels, taps = layer.taps;
  const int parts = (channels + kChannelsPerTask - 1) / kChannelsPerTask;
  tasks.share(batch.span_count * parts, [&](int task) {
    const Span& span = batch.spans[task / parts];
    const int first = task % parts * kChannelsPerTask;
    const int count = std::min(kChannelsPerTask, channels - first);
    float* state = layer.states + int64_t(batch.block_tables[span.block_table]) * taps * channels;
    // A negative token is one from before the span.
    const auto input = [&](int token) -> const float* {
      if (token < 0) return state + (taps + token) * channels + first;
      return layer.input[span.first_token + token] + first;
    };
    for (int token = 0; token < span.tokens; ++token) {
      float* output = layer.output[span.first_token + token] + first;
      std::copy_n(layer.bias + first, count, output);
      for (int tap = 0; tap < taps; ++tap) {
        const float* weights = layer.weights + tap * channels + first;
        const float* values = input(token + 1 - taps + tap);
#pragma omp simd
        for (int i = 0; i < count; ++i) output[i] += weights[i] * values[i];
      }
    }
    for (int tap = 0; tap < taps; ++tap) {
      std::copy_n(input(span.tokens - taps + tap), count, state + tap * channels + first);
    }
  });
}

// Gated linear attention, of which Mamba 2 is a case. For each token and head:
//   state = decay * state + outer(key, value), and output = query * state.
// The delta rule writes rate * (value - key * decay * state) in the place of the value.
struct Recurrence {
  Rows queries, keys;  // Each row is [key head][key size].
  Rows values;  // Each row is [head][value size], as the output's is.
  Rows decays, rates;  // Each row is [head]. Only the delta rule has rates.
  Rows output;
  float* states;  // States are [slot][head][key size][value size].
  int32_t heads, key_heads, key_size, value_size;
};

inline void recur(const Recurrence& layer, const Batch& batch, int, Tasks& tasks) {
  const int key_size = layer.key_size, size = layer.value_size;
  tasks.share(batch.span_count * layer.heads, [&](int task) {
    const Span& span = batch.spans[task / layer.heads];
    const int head = task % layer.heads, key_head = head / (layer.heads / layer.key_heads);
    const int64_t slot = batch.block_tables[span.block_table];
    float* state = layer.states + (slot * layer.heads + head) * key_size * size;
    static thread_local std::vector<float> scratch;
    scratch.resize(size);
    for (int row = span.first_token; row < span.first_token + span.tokens; ++row) {
      const float* query = layer.queries[row] + key_head * key_size;
      const float* key = layer.keys[row] + key_head * key_size;
      const float* value = layer.values[row] + head * size;
      const float decay = layer.decays[row][head];
      if (layer.rates.data) {
        float* delta = scratch.data();
        std::fill_n(delta, size, 0.f);
        for (int k = 0; k < key_size; ++k) {
          const float* line = state + k * size, factor = key[k];
#pragma omp simd
          for (int i = 0; i < size; ++i) delta[i] += factor * line[i];
        }
        const float rate = layer.rates[row][head];
        for (int i = 0; i < size; ++i) delta[i] = rate * (value[i] - decay * delta[i]);
        value = delta;
      }
      float* output = layer.output[row] + head * size;
      std::fill_n(output, size, 0.f);
      for (int k = 0; k < key_size; ++k) {
        float* line = state + k * size;
        const float written = key[k], read = query[k];
#pragma omp simd
        for (int i = 0; i < size; ++i) {
          line[i] = decay * line[i] + written * value[i];
          output[i] += read * line[i];
        }
      }
    }
  });
}
