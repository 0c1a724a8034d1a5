// Linear layers in any format. Layers that read the same input run as one fused projection.
#pragma once

#include <array>

#include "formats.h"
#include "step.h"

struct Projection {
  // Tiles are ordered by panel and then by group, so that a task reads them in order.
  const void* tiles;
  const float* bias;  // The bias is padded to whole panels.
  Rows output;
  int32_t out_features;
};

struct Linear {
  Rows input;
  void* prepared;  // This holds the input in the format's own form, by group and then by row.
  int32_t in_features, projection_count;
  const Projection* projections;
};

// Each group of consecutive rows goes through one projection, as tokens go through an expert.
struct GroupedLinear {
  Linear linear;
  Rows output;
  const int64_t *choices, *ends;  // Each group has a projection's index, and ends before a row.
  int32_t group_count;
};

// A task's sums and one tile of weights fit in the L1 cache together.
constexpr int kRowsPerTask = 64;
constexpr size_t kPrefetchBytes = 4096;

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

// A row's last group is padded with zeros.
template <class Stored>
INLINE void read_group(const Stored* row, int in_features, int group, Group& values) {
  const Stored* source = row + group * kGroup;
  std::array<Stored, kGroup> padded;
  if (const int count = in_features - group * kGroup; count < kGroup) {
    std::fill(std::copy_n(source, count, padded.begin()), padded.end(), 0.f);
    source = padded.data();
  }
  UNROLL for (int i = 0; i < kGroup / kLanes; ++i) values[i] = widen(source + i * kLanes);
}

// `tiles` starts as zeros, which is what pads the last panel.
template <class Format, class Stored>
void pack(const Stored* weights, int out_features, int in_features, void* tiles, int threads) {
  const int groups = ceil_div(in_features, kGroup);
#pragma omp parallel for num_threads(threads)
  for (int panel = 0; panel < ceil_div(out_features, kPanel); ++panel) {
    auto* first_tile = static_cast<typename Format::Weights*>(tiles) + int64_t(panel) * groups;
    for (int column = 0; column < std::min(kPanel, out_features - panel * kPanel); ++column) {
      const Stored* row = weights + int64_t(panel * kPanel + column) * in_features;
      for (int group = 0; group < groups; ++group) {
        Group values;
        read_group(row, in_features, group, values);
        Format::pack(values, column, first_tile[group]);
      }
    }
  }
}

template <class Format>
void prepare(const Linear& linear, const Batch&, int rows, Tasks& tasks) {
  auto* prepared = static_cast<typename Format::Inputs*>(linear.prepared);
  tasks.share(rows, [&](int row) {
    for (int group = 0; group * kGroup < linear.in_features; ++group) {
      Group values;
      read_group(linear.input[row], linear.in_features, group, values);
      Format::prepare(values, prepared[group * rows + row]);
    }
  });
}

// `stored` is the tile in memory that `tile` was read from. A later one is fetched meanwhile.
template <class Format, class Stored>
INLINE void multiply_tile(const typename Format::Weights& tile,
                          const typename Format::Inputs* inputs, int rows, Sums* totals,
                          const Stored* stored) {
  if constexpr (Format::kHasHalves) {
    // With many rows, it pays to widen the weights once and not for each few rows.
    if (rows > 2 * Format::kRows) {
      alignas(64) FloatFormat<float>::Weights wide;
      for (int i = 0; i < kGroup; ++i) {
        UNROLL for (int column = 0; column < kPanel; column += kLanes) {
          store(&wide.values[i][column], widen(&tile.values[i][column]));
        }
      }
      return multiply_tile<FloatFormat<float>>(wide, inputs, rows, totals, stored);
    }
  }
  const int loads = Format::kLoads * ceil_div(rows, Format::kRows);
  Prefetcher ahead{reinterpret_cast<const char*>(stored) + std::max(kPrefetchBytes, sizeof(Stored)),
                   ceil_div(sizeof(Stored), loads)};
  for_row_tiles<Format::kRows>(rows, [&](int row, auto count) {
    Format::template multiply<count>(tile, inputs + row, totals + row, ahead);
  });
}

template <class Format>
void multiply_panel(const Linear& linear, const Projection& projection, int panel, int rows,
                    int first_row, int end_row) {
  using Weights = typename Format::Weights;
  const int groups = ceil_div(linear.in_features, kGroup);
  const int count = std::min(kRowsPerTask, end_row - first_row);
  const auto* tile = static_cast<const Weights*>(projection.tiles) + int64_t(panel) * groups;
  const auto* inputs = static_cast<const typename Format::Inputs*>(linear.prepared) + first_row;

  Sums totals[kRowsPerTask];
  for (int row = 0; row < count; ++row) {
    std::memcpy(totals[row], projection.bias + panel * kPanel, sizeof(Sums));
  }
  for (int group = 0; group < groups; ++group, ++tile, inputs += rows) {
    multiply_tile<Format>(*tile, inputs, count, totals, tile);
  }
  const int columns = std::min(kPanel, projection.out_features - panel * kPanel);
  for (int row = 0; row < count; ++row) {
    float* output = projection.output[first_row + row] + panel * kPanel;
    if (columns == kPanel) std::memcpy(output, totals[row], sizeof(Sums));
    else std::memcpy(output, totals[row], columns * sizeof(float));
  }
}

template <class Format>
void multiply(const Linear& linear, const Batch&, int rows, Tasks& tasks) {
  int panels = 0;
  for (int index = 0; index < linear.projection_count; ++index) {
    panels += ceil_div(linear.projections[index].out_features, kPanel);
  }
  const int row_blocks = ceil_div(rows, kRowsPerTask);
  tasks.share(panels * row_blocks, [&](int task) {
    const Projection* projection = linear.projections;
    int panel = task / row_blocks;
    while (panel * kPanel >= projection->out_features) {
      panel -= ceil_div(projection++->out_features, kPanel);
    }
    multiply_panel<Format>(linear, *projection, panel, rows, task % row_blocks * kRowsPerTask, rows);
  });
}

template <class Format>
void multiply_groups(const GroupedLinear& grouped, const Batch&, int rows, Tasks& tasks) {
  const Linear& linear = grouped.linear;
  const int panels = ceil_div(linear.projections->out_features, kPanel);
  tasks.share(grouped.group_count * panels, [&](int task) {
    const int group = task / panels, end = grouped.ends[group];
    Projection projection = linear.projections[grouped.choices[group]];
    projection.output = grouped.output;
    for (int row = group ? grouped.ends[group - 1] : 0; row < end; row += kRowsPerTask) {
      multiply_panel<Format>(linear, projection, task % panels, rows, row, end);
    }
  });
}
