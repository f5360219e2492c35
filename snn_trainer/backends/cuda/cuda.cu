// The entry points of the CUDA back end. Each launches the time loop of one of a circuit's blocks.
// Not brainevent/common.h, which needs headers that pip's CUDA may lack.
#include "brainevent/check.h"
#include "brainevent/tensor.h"
#include "cuda_neuron.h"

namespace {
#include "generated.h"  // TILE, the cells, and ST_LAYERS: a `Recurrent` or `Feedforward` for each kind of block.
}

#include "cuda_feedforward.h"
#include "cuda_recurrent.h"

namespace {

template <class Arrays>
void launch(void (*kernel)(Arrays), size_t blocks, int threads, Arrays arrays, int64_t stream) {
  void* arguments[] = {&arrays};
  BE_CUDA_CHECK(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, 0, cudaStream_t(stream)));
}

template <class Cell, int H>
struct Feedforward {
  static size_t blocks(int trials) { return (size_t(trials) * H + FEEDFORWARD_THREADS - 1) / FEEDFORWARD_THREADS; }
  static void run(const Forward& a, int64_t stream) {
    launch(feedforward_forward<Cell, H>, blocks(a.trials), FEEDFORWARD_THREADS, a, stream);
  }
  static void run(const Backward& a, int64_t stream) {
    launch(feedforward_backward<Cell, H>, blocks(a.trials), FEEDFORWARD_THREADS, a, stream);
  }
};

template <class Cell, int H, int SENT, int PORT>
struct Recurrent {
  static void run(const Forward& a, int64_t stream) {
    launch(recurrent_forward<Cell, H, SENT, PORT>, a.trials, ForwardLayout<H>::THREADS, a, stream);
  }
  static void run(const Backward& a, int64_t stream) {
    launch(recurrent_backward<Cell, H, SENT, PORT>, a.trials, BackwardLayout<H>::THREADS, a, stream);
  }
};

template <class Arrays, class... Layers>
void run(int layer, const Arrays& arrays, int64_t stream) {
  void (*const table[])(const Arrays&, int64_t) = {Layers::run...};
  table[layer](arrays, stream);
}

float* floats(const BE::Tensor& x) { return x.numel() ? static_cast<float*>(x.data_ptr()) : nullptr; }
const int32_t* integers(const BE::Tensor& x) { return static_cast<const int32_t*>(x.data_ptr()); }

}  // namespace

void forward(const BE::Tensor constants, const BE::Tensor recurrent, const BE::Tensor currents,
             const BE::Tensor lengths, const BE::Tensor first_state, BE::Tensor outputs, BE::Tensor last_state,
             BE::Tensor saved, int32_t layer, int64_t stream) {
  const Forward arrays{floats(constants),   floats(recurrent), floats(currents),   integers(lengths),
                       floats(first_state), floats(outputs),   floats(last_state), floats(saved),
                       int(outputs.size(1)), int(outputs.size(2))};
  run<Forward, ST_LAYERS>(layer, arrays, stream);
}

void backward(const BE::Tensor constants, const BE::Tensor recurrent, const BE::Tensor currents,
              const BE::Tensor lengths, const BE::Tensor saved, const BE::Tensor d_outputs,
              const BE::Tensor d_last_state, BE::Tensor d_currents, BE::Tensor d_first_state, BE::Tensor d_constants,
              int32_t layer, int64_t stream) {
  const Backward arrays{floats(constants),     floats(recurrent),   floats(currents),       integers(lengths),
                        floats(saved),         floats(d_outputs),   floats(d_last_state),   floats(d_currents),
                        floats(d_first_state), floats(d_constants), int(d_outputs.size(1)), int(d_outputs.size(2))};
  run<Backward, ST_LAYERS>(layer, arrays, stream);
}
