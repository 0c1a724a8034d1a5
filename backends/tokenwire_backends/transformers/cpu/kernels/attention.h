// Paged attention, which reads the KV pool in place through each sequence's block table.
#pragma once

#include <cmath>
#include <vector>

#include "simd.h"
#include "step.h"

constexpr int kBlock = 16;

struct Attention {
  Rows queries, keys, values, output;  // Each row is [head][size].
  void* key_pool;  // Keys are [block][KV head][size][token], so that a vector holds several tokens.
  void* value_pool;  // Values are [block][KV head][token][size].
  const float* sinks;  // Each head may have one more score, whose value is zero.
  int32_t heads, kv_heads, key_size, value_size;
  int32_t window;  // With 0, a token sees others at any distance.
  int32_t chunk;  // Unless this is 0, a token sees only its own chunk of this many positions.
  float scale;
  float soft_cap;  // With 0, attention scores are not capped.
};

// The part of the pool that belongs to one KV head of one sequence.
template <class Stored>
struct History {
  const Attention& layer;
  const int32_t* block_table;
  int kv_head;

  Stored* key(int position) const {
    Stored* block = static_cast<Stored*>(layer.key_pool) + start(position) * layer.key_size;
    return block + position % kBlock;
  }

  Stored* value(int position) const {
    return static_cast<Stored*>(layer.value_pool) +
           (start(position) + position % kBlock) * layer.value_size;
  }

  int64_t start(int position) const {
    return (int64_t(block_table[position / kBlock]) * layer.kv_heads + kv_head) * kBlock;
  }
};

// Calls `work(span, history)` for each span and KV head.
template <class Stored, class Work>
void for_histories(const Attention& layer, const Batch& batch, Tasks& tasks, Work work) {
  tasks.share(batch.span_count * layer.kv_heads, [&](int task) {
    const Span& span = batch.spans[task % batch.span_count];
    const int32_t* block_table = batch.block_tables + span.block_table;
    work(span, History<Stored>{layer, block_table, task / batch.span_count});
  });
}

template <class Stored>
INLINE void write(const float* source, int size, Stored* target, int stride) {
  for (int first = 0; first < size; first += kLanes) {
    const int start = std::min(first, size - kLanes);
    Stored vector[kLanes];
    narrow(load<Floats>(source + start), vector);
    for (int lane = 0; lane < kLanes; ++lane) target[(start + lane) * stride] = vector[lane];
  }
}

template <class Stored>
void store_kv(const Attention& layer, const Batch& batch, int, Tasks& tasks) {
  for_histories<Stored>(layer, batch, tasks, [&](const Span& span, History<Stored> history) {
    for (int token = 0; token < span.tokens; ++token) {
      const int row = batch.row_of_token[span.first_token + token];
      const float* key = layer.keys[row] + history.kv_head * layer.key_size;
      const float* value = layer.values[row] + history.kv_head * layer.value_size;
      write(key, layer.key_size, history.key(span.position + token), kBlock);
      write(value, layer.value_size, history.value(span.position + token), 1);
    }
  });
}

struct Query {
  const float* values;
  float* output;
  int begin, end;  // The query attends to the positions in [begin, end).
  int head;
};

// Turns the scores that a query sees into weights and zeroes the rest. Returns their sum.
inline float softmax(const Query& query, const Attention& layer, int begin, int end,
                     float* scores) {
  float scale = layer.scale;
  if (const float cap = layer.soft_cap) {
#pragma omp simd
    for (int i = query.begin; i < query.end; ++i) {
      scores[i] = hyperbolic_tangent(scores[i] * (scale / cap));
    }
    scale = cap;
  }
  float most = -INFINITY, sum = 0;
#pragma omp simd reduction(max : most)
  for (int i = query.begin; i < query.end; ++i) most = most > scores[i] ? most : scores[i];
#pragma omp simd reduction(+ : sum)
  for (int i = query.begin; i < query.end; ++i) {
    scores[i] = exponential((scores[i] - most) * scale);
    sum += scores[i];
  }
  std::fill(scores + begin, scores + query.begin, 0.f);
  std::fill(scores + query.end, scores + end, 0.f);
  // A sink so large that this overflows rightly leaves the values no weight.
  return layer.sinks ? sum + std::exp(layer.sinks[query.head] - most * scale) : sum;
}

// The queries are in order of position. `scratch` has room for `stride` scores for each.
template <int Count, class Stored>
void attend_tile(const Query* queries, History<Stored> history, float* scratch, int stride) {
  const Attention& layer = history.layer;
  const int begin = queries[0].begin, end = queries[Count - 1].end;

  const int last_vector = (end - 1) / kLanes * kLanes;
  for (int first = begin / kLanes * kLanes; first < end; first += kVectors * kLanes) {
    const Stored *keys[kVectors], *next_keys[kVectors];
    UNROLL for (int column = 0; column < kVectors; ++column) {
      keys[column] = history.key(std::min(first + column * kLanes, last_vector));
      next_keys[column] = history.key(std::min(first + (kVectors + column) * kLanes, last_vector));
    }
    Floats sums[Count][kVectors] = {};
    accumulate(sums, layer.key_size, [&](int row, int i) { return queries[row].values[i]; },
               [&](int i, int column) {
                 __builtin_prefetch(next_keys[column] + i * kBlock, 0, 2);
                 return widen(keys[column] + i * kBlock);
               });
    UNROLL for (int row = 0; row < Count; ++row) {
      UNROLL for (int column = 0; column < kVectors; ++column) {
        store(scratch + row * stride + first + column * kLanes, sums[row][column]);
      }
    }
  }

  float totals[Count];
  for (int row = 0; row < Count; ++row) {
    totals[row] = softmax(queries[row], layer, begin, end, scratch + row * stride);
  }

  for (int first = 0; first < layer.value_size; first += kVectors * kLanes) {
    // Where a head is no whole number of vectors, the last ones overlap.
    int offsets[kVectors];
    UNROLL for (int column = 0; column < kVectors; ++column) {
      offsets[column] = std::min(first + column * kLanes, layer.value_size - kLanes);
    }
    Floats sums[Count][kVectors] = {};
    for (int position = begin, count; position < end; position += count) {
      count = std::min(end - position, kBlock - position % kBlock);
      const Stored* values = history.value(position);
      const Stored* next_values = history.value(std::min(position + 2 * kBlock, end - count));
      accumulate(sums, count, [&](int row, int i) { return scratch[row * stride + position + i]; },
                 [&](int i, int column) {
                   const int offset = i * layer.value_size + offsets[column];
                   __builtin_prefetch(next_values + offset, 0, 2);
                   return widen(values + offset);
                 });
    }
    UNROLL for (int row = 0; row < Count; ++row) {
      UNROLL for (int column = 0; column < kVectors; ++column) {
        store(queries[row].output + offsets[column], sums[row][column] * (1 / totals[row]));
      }
    }
  }
}

// Query heads that share a KV head go in one tile, so that its keys and values are read once.
template <class Stored>
void attend(const Attention& layer, const Batch& batch, int rows, Tasks& tasks) {
  const int sharing = layer.heads / layer.kv_heads;
  for_histories<Stored>(layer, batch, tasks, [&](const Span& span, History<Stored> history) {
    static thread_local std::vector<Query> queries;
    static thread_local std::vector<float> scratch;
    queries.clear();
    for (int token = 0; token < span.tokens; ++token) {
      const int row = batch.row_of_token[span.first_token + token], position = span.position + token;
      int begin = 0;
      int end = batch.visible_ends ? batch.visible_ends[span.first_token + token] : position + 1;
      if (layer.window) {
        begin = std::max(0, position + 1 - layer.window);
        end = std::min(end, position + layer.window);
      }
      if (layer.chunk) begin = position / layer.chunk * layer.chunk;
      for (int index = 0; row < rows && index < sharing; ++index) {
        const int head = history.kv_head * sharing + index;
        queries.push_back({layer.queries[row] + head * layer.key_size,
                           layer.output[row] + head * layer.value_size, begin, end, head});
      }
    }
    if (queries.empty()) return;
    const int stride = (queries.back().end / kLanes + kVectors + 1) * kLanes;
    scratch.resize(std::max<size_t>(scratch.size(), kFloatRows * stride));
    for_row_tiles<kFloatRows>(queries.size(), [&](int first, auto count) {
      attend_tile<count>(&queries[first], history, scratch.data(), stride);
    });
  });
}
