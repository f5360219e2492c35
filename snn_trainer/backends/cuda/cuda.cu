// The entry points of the CUDA back end. Each launches the time loop of one of a circuit's stages.
// Not brainevent/common.h, which needs headers that pip's CUDA may lack.
#include "brainevent/check.h"
#include "brainevent/tensor.h"
#include "cuda_feedforward.h"
#include "cuda_recurrent.h"

namespace {

template <class Arrays>
void launch(void (*kernel)(Arrays), size_t blocks, int threads, Arrays arrays, int64_t stream) {
  void* arguments[] = {&arrays};
  BE_CUDA_CHECK(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, 0, cudaStream_t(stream)));
}

template <class Cell>
struct Feedforward {
  static size_t blocks(size_t trials) { return (trials * Cell::WIDTH + FEEDFORWARD_THREADS - 1) / FEEDFORWARD_THREADS; }
  static void run(const Forward& a, int64_t stream) {
    launch(feedforward_forward<Cell>, blocks(a.trials), FEEDFORWARD_THREADS, a, stream);
  }
  static void run(const Backward& a, int64_t stream) {
    launch(feedforward_backward<Cell>, blocks(a.trials), FEEDFORWARD_THREADS, a, stream);
  }
};

template <class Onward, class Back>
struct Recurrent {
  static void run(const Forward& a, int64_t stream) {
    launch(recurrent_forward<Onward>, a.trials, Onward::GROUPS * Onward::COLUMNS, a, stream);
  }
  static void run(const Backward& a, int64_t stream) {
    launch(recurrent_backward<Back>, a.trials, Back::GROUPS * Back::COLUMNS, a, stream);
  }
};

#include "generated.h"  // A namespace for each stage, and ST_LOOPS, which lists their kernels.

template <class Arrays, class... Loops>
void run(int loop, const Arrays& arrays, int64_t stream) {
  void (*const table[])(const Arrays&, int64_t) = {Loops::run...};
  table[loop](arrays, stream);
}

float* floats(const BE::Tensor& x) { return x.numel() ? static_cast<float*>(x.data_ptr()) : nullptr; }
const int32_t* integers(const BE::Tensor& x) { return static_cast<const int32_t*>(x.data_ptr()); }

}  // namespace

void forward(const BE::Tensor constants, const BE::Tensor weights, const BE::Tensor tables, const BE::Tensor currents,
             const BE::Tensor lengths, const BE::Tensor first_state, BE::Tensor outputs, BE::Tensor last_state,
             BE::Tensor saved, int32_t loop, int32_t steps, int64_t stream) {
  const Forward arrays{floats(constants), floats(weights),     integers(tables),    floats(currents),
                       integers(lengths), floats(first_state), floats(outputs),     floats(last_state),
                       floats(saved),     steps,               int(lengths.numel())};
  run<Forward, ST_LOOPS>(loop, arrays, stream);
}

void backward(const BE::Tensor constants, const BE::Tensor weights, const BE::Tensor tables, const BE::Tensor currents,
              const BE::Tensor lengths, const BE::Tensor saved, const BE::Tensor d_outputs,
              const BE::Tensor d_last_state, BE::Tensor d_currents, BE::Tensor d_first_state, BE::Tensor d_constants,
              int32_t loop, int32_t steps, int64_t stream) {
  const Backward arrays{floats(constants),  floats(weights),       integers(tables),    floats(currents),
                        integers(lengths),  floats(saved),         floats(d_outputs),   floats(d_last_state),
                        floats(d_currents), floats(d_first_state), floats(d_constants), steps,
                        int(lengths.numel())};
  run<Backward, ST_LOOPS>(loop, arrays, stream);
}
