// A step is a list of stages. All threads share each stage's tasks, and then go on to the next.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "rows.h"

// A few consecutive tokens of one sequence.
struct Span {
  int32_t first_token, tokens, position;
  int32_t block_table;  // The sequence's table starts at this index of `Batch::block_tables`.
};

struct Batch {
  int32_t tokens, logit_rows, span_count;
  const Span* spans;
  const int32_t* block_tables;
  // Tokens whose logits are wanted have the first rows, so that later stages can skip the rest.
  const int32_t* row_of_token;
  // Each token attends to the positions before its entry here. Without this table, it is causal.
  const int32_t* visible_ends;
};

// Threads claim tasks instead of owning a share, so one that the system has descheduled holds up
// the others only if it is in the middle of a task.
class alignas(64) Tasks {
 public:
  // Returns once `work` is done for each task below `count`, by this thread or another.
  template <class Work>
  void share(int count, Work work) {
    for (int first = next_.load(std::memory_order_relaxed); first < count;) {
      // Long runs first keep a thread's reads sequential, and short ones last even out the end.
      const int length = std::max(1, (count - first) / (2 * omp_get_num_threads()));
      if (!next_.compare_exchange_weak(first, first + length, std::memory_order_relaxed)) continue;
      for (const int end = first + length; first < end; ++first) work(first);
      done_.fetch_add(length, std::memory_order_release);
    }
    for (int spins = 0; done_.load(std::memory_order_acquire) < count;) {
      if (spins < kSpinsBeforeYield) ++spins; else std::this_thread::yield();
    }
  }

 private:
  static constexpr int kSpinsBeforeYield = 20000;
  std::atomic<int> next_{0}, done_{0};
};

using Kernel = void(const void* arguments, const Batch& batch, int rows, Tasks& tasks);

struct Stage {
  Kernel* kernel;
  const void* arguments;
  int32_t logit_rows_only;
};

// Generated code that works on one token at a time, such as a norm or an activation.
struct RowFunction {
  void (*function)(const Rows* operands, int row);
  const Rows* operands;
};

inline void map_rows(const RowFunction& map, const Batch&, int rows, Tasks& tasks) {
  tasks.share(rows, [&](int row) { map.function(map.operands, row); });
}
