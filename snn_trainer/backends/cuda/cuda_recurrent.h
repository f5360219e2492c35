// Recurrence: output SENT comes back through a matrix into port PORT, one step later. A CUDA block takes one trial
// through time, and its neurons meet in shared memory at every step.
//
// The block's threads form groups, each of which sums its share of the recurrent product for every neuron. Group 0
// adds the shares in a fixed order and runs the cell. Each step saves the state before it, then its whole currents.
#include "cuda_neuron.h"

namespace {

constexpr int WARP = 32;
constexpr int ceiling(int n, int unit) { return (n + unit - 1) / unit; }

template <int H, int MOST_THREADS>
struct Layout {
  static constexpr int WORDS = ceiling(H, WARP), WIDTH = WORDS * WARP;
  static constexpr int EACH = ceiling(WIDTH, MOST_THREADS);    // Neurons to a thread.
  static constexpr int COLUMNS = ceiling(WORDS, EACH) * WARP;  // Threads to a group.
  static constexpr int GROUPS = 4 * COLUMNS <= MOST_THREADS ? 4 : 2 * COLUMNS <= MOST_THREADS ? 2 : 1;
  static constexpr int THREADS = GROUPS * COLUMNS;
};

template <int H>
using ForwardLayout = Layout<H, 1024>;
// Half as many threads get twice the registers, which leaves room for weights beside the cell's derivative.
template <int H>
using BackwardLayout = Layout<H, H <= 512 ? 512 : 1024>;

// The shares of the groups other than 0, on their way to it.
template <class L>
struct Shares {
  Real of[L::GROUPS][L::GROUPS > 1 ? L::WIDTH : 1];

  ST_INLINE void give(int group, int neuron, Real share) {
    if (L::GROUPS > 1 && group > 0) of[group][neuron] = share;
  }
  ST_INLINE Real total(int neuron, Real own) const {
    ST_UNROLL for (int group = 1; group < L::GROUPS; ++group) own += of[group][neuron];
    return own;
  }
};

// The last step's outputs, with a bit for each that is not zero.
template <class L>
struct Activity {
  Real value[L::WIDTH];
  unsigned bits[L::WORDS];

  // Whole warps must call this together.
  ST_INLINE void publish(int neuron, Real output) {
    value[neuron] = output;
    const unsigned word = __ballot_sync(~0u, output != 0);
    if (neuron % WARP == 0) bits[neuron / WARP] = word;
  }

  // Active neurons are taken a few at a time, so that the loads of their weights overlap.
  ST_INLINE Real share(int group, const float* column) const {
    constexpr int AT_ONCE = 4;
    Real sum = 0;
    for (int word = group; word < L::WORDS; word += L::GROUPS) {
      for (unsigned left = bits[word]; left;) {
        Real output[AT_ONCE], weight[AT_ONCE];
        ST_UNROLL for (int i = 0; i < AT_ONCE; ++i, left &= left - 1) {
          const int from = word * WARP + __ffs(left) - 1;
          output[i] = left ? value[from] : 0;
          weight[i] = left ? __ldg(column + from * L::WIDTH) : 0;
        }
        ST_UNROLL for (int i = 0; i < AT_ONCE; ++i) sum = fmaf(output[i], weight[i], sum);
      }
    }
    return sum;
  }
};

// A group's rows of one neuron's weights, for the dense backward product. The first few stay in registers.
template <class L>
struct Column {
  static constexpr int ROWS = L::WIDTH / L::GROUPS, CACHED = L::THREADS > 512 ? 0 : ROWS < 64 ? ROWS : 64;
  Values<CACHED> cached;
  const float* weights;

  ST_INLINE void open(const float* first) { cached.load(weights = first, L::WIDTH); }
  ST_INLINE Real times(const Real* x) const {
    Real sums[4] = {};  // Four chains of additions overlap.
    ST_UNROLL for (int row = 0; row < CACHED; ++row) sums[row % 4] = fmaf(cached.at[row], x[row], sums[row % 4]);
    _Pragma("unroll 1") for (int row = CACHED; row < ROWS; row += 8) {
      ST_UNROLL for (int i = 0; i < 8; ++i) {
        sums[i % 4] = fmaf(__ldg(weights + (row + i) * L::WIDTH), x[row + i], sums[i % 4]);
      }
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// Runs over a thread's neurons, padding included, as `n`, with `i` counting them. Warps stay together.
#define ST_EACH_NEURON \
  ST_UNROLL for (int i = 0, n = threadIdx.x % L::COLUMNS; i < L::EACH; ++i, n += L::COLUMNS) if (n < L::WIDTH)

template <class Cell, int H, int SENT, int PORT>
__global__ void __launch_bounds__(ForwardLayout<H>::THREADS, 1) recurrent_forward(const Forward a) {
  using L = ForwardLayout<H>;
  constexpr int S = Cell::STATES, P = Cell::PORTS;
  __shared__ Activity<L> activity;
  __shared__ Shares<L> shares;
  const int group = threadIdx.x / L::COLUMNS, length = a.lengths[blockIdx.x];
  const size_t plane = size_t(a.trials) * H, trial = size_t(blockIdx.x) * H, series = a.steps * plane;
  Values<Cell::CONSTANTS> k[L::EACH];
  Values<S> s[L::EACH];
  Values<P> coming[L::EACH];
  Real share[L::EACH] = {};

  ST_EACH_NEURON {
    if (group > 0) continue;
    if (n < H) {
      k[i].load(a.constants + n, H);
      s[i].load(a.first_state + trial + n, plane);
      if (length > 0) coming[i].load(a.currents + trial + n, series);
    }
    activity.publish(n, n < H ? a.first_state[S * plane + trial + n] : 0);
  }
  __syncthreads();

  for (int t = 0; t < length; ++t) {
    ST_EACH_NEURON { shares.give(group, n, share[i] = activity.share(group, a.recurrent + n)); }
    __syncthreads();
    ST_EACH_NEURON {
      if (group > 0) continue;
      Values<Cell::OUTPUTS> out;
      if (n < H) {
        const size_t at = t * plane + trial + n;
        Values<P> in = coming[i];
        in.at[PORT] += shares.total(n, share[i]);
        if (t + 1 < length) coming[i].load(a.currents + at + plane, series);  // Arrives during the next product.
        if (a.saved) {
          float* saved = a.saved + t * plane * (S + P) + trial + n;
          s[i].store(saved, plane);
          in.store(saved + S * plane, plane);
        }
        Cell::forward(k[i].at, s[i].at, in.at, out.at);
        out.store(a.outputs + at, series);
      }
      activity.publish(n, out.at[SENT]);
    }
    __syncthreads();
  }

  ST_EACH_NEURON {
    if (group > 0 || n >= H) continue;
    s[i].store(a.last_state + trial + n, plane);
    a.last_state[S * plane + trial + n] = activity.value[n];
    clear<Cell::OUTPUTS>(a.outputs + trial + n, plane, length, a.steps);
    if (a.saved) clear<1>(a.saved + trial + n, plane, size_t(length) * (S + P), size_t(a.steps) * (S + P));
  }
}

template <class Cell, int H, int SENT, int PORT>
__global__ void __launch_bounds__(BackwardLayout<H>::THREADS, 1) recurrent_backward(const Backward a) {
  using L = BackwardLayout<H>;
  constexpr int S = Cell::STATES, P = Cell::PORTS;
  __shared__ __align__(16) Real d_current[L::WIDTH];
  __shared__ Shares<L> shares;
  const int group = threadIdx.x / L::COLUMNS, first_row = group * Column<L>::ROWS, length = a.lengths[blockIdx.x];
  const size_t plane = size_t(a.trials) * H, trial = size_t(blockIdx.x) * H, series = a.steps * plane;
  Column<L> column[L::EACH];
  Values<Cell::CONSTANTS> k[L::EACH], dk[L::EACH];
  Values<S> ds[L::EACH];
  Values<S + P> saved[L::EACH];
  Values<Cell::OUTPUTS> d_out[L::EACH];
  Real d_fed_back[L::EACH] = {};
  const auto fetch = [&](int i, int n, int t) {
    if (t < 0) return;
    saved[i].load(a.saved + t * plane * (S + P) + trial + n, plane);
    d_out[i].load(a.d_outputs + t * plane + trial + n, series);
  };

  ST_EACH_NEURON {
    column[i].open(a.recurrent + first_row * L::WIDTH + n);
    if (group > 0) continue;
    d_current[n] = 0;
    if (n >= H) continue;
    k[i].load(a.constants + n, H);
    ds[i].load(a.d_last_state + trial + n, plane);
    d_fed_back[i] = a.d_last_state[S * plane + trial + n];
    fetch(i, n, length - 1);
  }

  for (int t = length - 1; t >= 0; --t) {
    ST_EACH_NEURON {
      if (group > 0 || n >= H) continue;
      Values<P> d_in;
      d_out[i].at[SENT] += d_fed_back[i];
      Cell::backward(k[i].at, saved[i].at, saved[i].at + S, ds[i].at, d_out[i].at, d_in.at, dk[i].at);
      d_in.store(a.d_currents + t * plane + trial + n, series);
      d_current[n] = d_in.at[PORT];
      fetch(i, n, t - 1);  // Arrives during the product.
    }
    __syncthreads();
    ST_EACH_NEURON { shares.give(group, n, d_fed_back[i] = column[i].times(d_current + first_row)); }
    __syncthreads();
    ST_EACH_NEURON {
      if (group == 0) d_fed_back[i] = shares.total(n, d_fed_back[i]);
    }
  }

  ST_EACH_NEURON {
    if (group > 0 || n >= H) continue;
    ds[i].store(a.d_first_state + trial + n, plane);
    a.d_first_state[S * plane + trial + n] = d_fed_back[i];
    dk[i].store(a.d_constants + trial + n, plane);
    clear<P>(a.d_currents + trial + n, plane, length, a.steps);
  }
}

}  // namespace
