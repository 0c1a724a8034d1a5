// Python loads this library. `../library.py` mirrors the structures of these files.

#include "attention.h"
#include "linear.h"
#include "mixers.h"

template <class Stored>
using Pack = void(const Stored* weights, int out_features, int in_features, void* tiles,
                  int threads);

struct LinearKernels {
  int32_t panel, group, tile_bytes, input_bytes;
  Pack<float>* pack_float32;
  Pack<Bfloat16>* pack_bfloat16;
  Kernel *prepare, *multiply, *multiply_groups;
};

struct AttentionKernels {
  Kernel *store_kv, *attend;
};

template <class Arguments, void Function(const Arguments&, const Batch&, int, Tasks&)>
void kernel(const void* arguments, const Batch& batch, int rows, Tasks& tasks) {
  Function(*static_cast<const Arguments*>(arguments), batch, rows, tasks);
}

template <class Format>
constexpr LinearKernels kLinear = {kPanel,
                                   kGroup,
                                   sizeof(typename Format::Weights),
                                   sizeof(typename Format::Inputs),
                                   pack<Format, float>,
                                   pack<Format, Bfloat16>,
                                   kernel<Linear, prepare<Format>>,
                                   kernel<Linear, multiply<Format>>,
                                   kernel<GroupedLinear, multiply_groups<Format>>};

template <class Stored>
constexpr AttentionKernels kAttention = {kernel<Attention, store_kv<Stored>>,
                                         kernel<Attention, attend<Stored>>};

#pragma GCC visibility push(default)
extern "C" {

const char* int8_instructions = INT8_KERNEL;

LinearKernels linear_int8 = kLinear<Int8Format>;
LinearKernels linear_float32 = kLinear<FloatFormat<float>>;
LinearKernels linear_bfloat16 = kLinear<FloatFormat<Bfloat16>>;
LinearKernels linear_float16 = kLinear<FloatFormat<Float16>>;

AttentionKernels attention_float32 = kAttention<float>;
AttentionKernels attention_float16 = kAttention<Float16>;

Kernel* row_function = kernel<RowFunction, map_rows>;
Kernel* convolution = kernel<Convolution, convolve>;
Kernel* recurrence = kernel<Recurrence, recur>;

// The threads are torch's own OpenMP team, so no second pool competes with it for the cores.
void run_stages(const Stage* stages, int count, const Batch* batch, int threads) {
  std::vector<Tasks> tasks(count);
#pragma omp parallel num_threads(threads)
  for (int index = 0; index < count; ++index) {
    const Stage& stage = stages[index];
    const int rows = stage.logit_rows_only ? batch->logit_rows : batch->tokens;
    stage.kernel(stage.arguments, *batch, rows, tasks[index]);
  }
}
}
#pragma GCC visibility pop
