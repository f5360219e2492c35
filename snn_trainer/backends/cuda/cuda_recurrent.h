// A loop of blocks that feed each other. One CUDA block takes a trial through time. stage.py writes the descriptions,
// `L`, that these kernels are compiled for: one for each direction.
//
// The stage's neurons lie side by side in "lanes", each block's filled up to whole warps. They meet in shared memory,
// in "taps": going forward an output, and going backward a port's gradient, of this step or of one LAG steps away.
// Blocks of one "level" step together, after those that they read within the step.
//
// The threads form groups, each of which sums its share of every product for every neuron. Group 0 adds the shares in
// a fixed order and runs the cells. Each step saves the state before it, and its whole currents.
#include "cuda_neuron.h"

namespace {

constexpr int WARP = 32;

template <class... Items>
struct List {};

template <class... Items, class Body>
ST_INLINE void each(List<Items...>, Body body) {
  (body(Items{}), ...);
}

// Calls body(block, neuron) for the block that lies in a lane, if it is of that level. The neuron may be padding.
// Warps stay together.
constexpr int ANY_LEVEL = -1;
template <class L, class Body>
ST_INLINE void at_lane(int lane, int level, Body body) {
  each(typename L::Blocks(), [&](auto block) {
    using B = decltype(block);
    if ((level == B::LEVEL || level == ANY_LEVEL) && unsigned(lane - B::LANE) < B::PADDED) body(block, lane - B::LANE);
  });
}

// Runs over a thread's lanes, with `i` counting them.
#define ST_EACH_LANE ST_UNROLL for (int i = 0, lane = threadIdx.x % L::COLUMNS; i < L::EACH; ++i, lane += L::COLUMNS)

// The shares of the groups other than 0, on their way to it.
template <class L, int SUMS>
struct Shares {
  Real of[L::GROUPS > 1 ? L::GROUPS - 1 : 1][SUMS][L::GROUPS > 1 ? L::LANES : 1];

  template <int N>
  ST_INLINE void give(int group, int lane, const Real* shares) {
    if (L::GROUPS == 1 || group == 0) return;
    ST_UNROLL for (int i = 0; i < N; ++i) of[group - 1][i][lane] = shares[i];
  }
  template <int N>
  ST_INLINE void add_to(Real* totals, int lane, const Real* own) const {
    ST_UNROLL for (int i = 0; i < N; ++i) {
      Real sum = own[i];
      ST_UNROLL for (int group = 1; group < L::GROUPS; ++group) sum += of[group - 1][i][lane];
      totals[i] += sum;
    }
  }
};

// Each of these gives a group's share of a product P for one neuron.

template <class L, class P>
ST_INLINE Real listed_share(int group, int neuron, const Real* tap, const float* weights, const int32_t* tables) {
  if (neuron >= P::To::WIDTH) return 0;
  const int32_t *starts = tables + P::TABLE_AT, *read = starts + P::To::WIDTH + 1;
  Real sum = 0;
  for (int s = starts[neuron] + group; s < starts[neuron + 1]; s += L::GROUPS)
    sum = fmaf(tap[read[s]], __ldg(weights + P::WEIGHTS_AT + s), sum);
  return sum;
}

// `bits` has one for each value of the tap that is not zero. A few are taken at a time, so that their loads overlap.
template <class L, class P>
ST_INLINE Real event_share(int group, const Real* tap, const unsigned* bits, const float* column) {
  constexpr int AT_ONCE = 4;
  Real sum = 0;
  for (int word = group; word < P::From::PADDED / WARP; word += L::GROUPS) {
    for (unsigned left = bits[word]; left;) {
      Real output[AT_ONCE], weight[AT_ONCE];
      ST_UNROLL for (int i = 0; i < AT_ONCE; ++i, left &= left - 1) {
        const int from = word * WARP + __ffs(left) - 1;
        output[i] = left ? tap[from] : 0;
        weight[i] = left ? __ldg(column + from * P::To::PADDED) : 0;
      }
      ST_UNROLL for (int i = 0; i < AT_ONCE; ++i) sum = fmaf(output[i], weight[i], sum);
    }
  }
  return sum;
}

// `tap` and `column` begin at the group's first row. The first few weights are `cached` in registers.
template <class L, class P>
ST_INLINE Real dense_share(const Real* tap, const float* column, const Real* cached) {
  Real sums[4] = {};  // Four chains of additions overlap.
  ST_UNROLL for (int row = 0; row < P::CACHED; ++row) sums[row % 4] = fmaf(cached[row], tap[row], sums[row % 4]);
  _Pragma("unroll 1") for (int row = P::CACHED; row < P::From::PADDED / L::GROUPS; row += 8) {
    ST_UNROLL for (int i = 0; i < 8; ++i)
      sums[i % 4] = fmaf(__ldg(column + (row + i) * P::To::PADDED), tap[row + i], sums[i % 4]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Where one neuron of this CUDA block's trial lies in the arrays.
template <class B>
struct Place {
  const size_t trials, steps, plane, series, own;

  ST_INLINE Place(int trials, int steps, int neuron)
      : trials(trials), steps(steps), plane(size_t(trials) * B::WIDTH), series(steps * plane),
        own(size_t(blockIdx.x) * B::WIDTH + neuron) {}
  ST_INLINE size_t in_planes(int block_at) const { return block_at * trials + own; }
  ST_INLINE size_t in_series(int block_at, int t) const { return block_at * trials * steps + t * plane + own; }
};

template <class A, class B>
constexpr bool SAME = A::LANE == B::LANE;

template <class L>
__global__ void __launch_bounds__(L::GROUPS * L::COLUMNS, 1) recurrent_forward(const Forward a) {
  __shared__ Real taps[L::TAPPED];
  __shared__ unsigned bits[L::TAPPED / WARP];
  __shared__ Shares<L, L::MOST_PORTS> shares;
  const int group = threadIdx.x / L::COLUMNS, length = a.lengths[blockIdx.x];
  Values<L::MOST_CONSTANTS> k[L::EACH];
  Values<L::MOST_STATES> s[L::EACH];
  Values<L::MOST_PORTS> coming[L::EACH], share[L::EACH];

  for (int i = threadIdx.x; i < L::TAPPED; i += L::GROUPS * L::COLUMNS) taps[i] = 0;
  for (int i = threadIdx.x; i < L::TAPPED / WARP; i += L::GROUPS * L::COLUMNS) bits[i] = 0;
  ST_EACH_LANE at_lane<L>(lane, ANY_LEVEL, [&](auto block, int n) {
    using B = decltype(block);
    if (group > 0 || n >= B::WIDTH) return;
    const Place<B> at(a.trials, a.steps, n);
    load<B::CONSTANTS>(k[i].at, a.constants + B::CONSTANTS_AT + n, B::WIDTH);
    load<B::STATES>(s[i].at, a.first_state + at.in_planes(B::STATES_AT), at.plane);
    if (length > 0) load<B::PORTS>(coming[i].at, a.currents + at.in_series(B::PORTS_AT, 0), at.series);
  });
  __syncthreads();

  for (int t = 0; t < length; ++t) ST_UNROLL for (int level = 0; level < L::LEVELS; ++level) {
    ST_EACH_LANE at_lane<L>(lane, level, [&](auto block, int n) {
      using B = decltype(block);
      share[i] = {};
      each(typename L::Products(), [&](auto product) {
        using P = decltype(product);
        if constexpr (SAME<typename P::To, B> && P::IS_DENSE)
          share[i].at[P::PLACE] +=
              event_share<L, P>(group, taps + P::TAP_AT, bits + P::TAP_AT / WARP, a.weights + P::WEIGHTS_AT + n);
        else if constexpr (SAME<typename P::To, B>)
          share[i].at[P::PLACE] += listed_share<L, P>(group, n, taps + P::TAP_AT, a.weights, a.tables);
      });
      shares.template give<B::PORTS>(group, lane, share[i].at);
    });
    __syncthreads();
    ST_EACH_LANE at_lane<L>(lane, level, [&](auto block, int n) {
      using B = decltype(block);
      if (group > 0) return;
      const Place<B> at(a.trials, a.steps, n);
      Values<B::OUTPUTS> out;
      if (n < B::WIDTH) {
        Values<L::MOST_PORTS> in = coming[i];
        shares.template add_to<B::PORTS>(in.at, lane, share[i].at);
        if (t + 1 < length)  // It arrives during the next product.
          load<B::PORTS>(coming[i].at, a.currents + at.in_series(B::PORTS_AT, t + 1), at.series);
        if (a.saved) {
          store<B::STATES>(a.saved + at.in_series(B::STATES_AT, t), at.series, s[i].at);
          store<B::PORTS>(a.saved + at.in_series(L::STATES + B::PORTS_AT, t), at.series, in.at);
        }
        B::forward(k[i].at, s[i].at, in.at, out.at);
        out.store(a.outputs + at.in_series(B::OUTPUTS_AT, t), at.series);
      }
      each(typename L::Taps(), [&](auto tap) {
        using T = decltype(tap);
        if constexpr (SAME<typename T::Of, B>) {
          Real value = T::LAG ? 0 : out.at[T::PLACE];
          if (T::LAG && t >= T::LAG && n < B::WIDTH)  // This thread wrote it.
            value = a.outputs[at.in_series(B::OUTPUTS_AT, t - T::LAG) + T::PLACE * at.series];
          taps[T::AT + n] = value;
          const unsigned word = __ballot_sync(~0u, value != 0);
          if (n % WARP == 0) bits[(T::AT + n) / WARP] = word;
        }
      });
    });
    __syncthreads();
  }

  ST_EACH_LANE at_lane<L>(lane, ANY_LEVEL, [&](auto block, int n) {
    using B = decltype(block);
    if (group > 0 || n >= B::WIDTH) return;
    const Place<B> at(a.trials, a.steps, n);
    store<B::STATES>(a.last_state + at.in_planes(B::STATES_AT), at.plane, s[i].at);
    clear<B::OUTPUTS>(a.outputs + at.in_series(B::OUTPUTS_AT, 0), at.plane, length, a.steps);
    if (!a.saved) return;
    clear<B::STATES>(a.saved + at.in_series(B::STATES_AT, 0), at.plane, length, a.steps);
    clear<B::PORTS>(a.saved + at.in_series(L::STATES + B::PORTS_AT, 0), at.plane, length, a.steps);
  });
}

template <class L>
__global__ void __launch_bounds__(L::GROUPS * L::COLUMNS, 1) recurrent_backward(const Backward a) {
  __shared__ __align__(16) Real taps[L::TAPPED];
  __shared__ Shares<L, L::MOST_OUTPUTS> shares;
  const int group = threadIdx.x / L::COLUMNS, length = a.lengths[blockIdx.x];
  Values<L::CACHED> cached[L::EACH];
  Values<L::MOST_CONSTANTS> k[L::EACH], dk[L::EACH];
  Values<L::MOST_STATES> s[L::EACH], ds[L::EACH];
  Values<L::MOST_PORTS> in[L::EACH];
  Values<L::MOST_OUTPUTS> d_out[L::EACH], share[L::EACH];
  const auto fetch = [&](auto block, int i, int n, int t) {
    using B = decltype(block);
    if (t < 0) return;
    const Place<B> at(a.trials, a.steps, n);
    load<B::STATES>(s[i].at, a.saved + at.in_series(B::STATES_AT, t), at.series);
    load<B::PORTS>(in[i].at, a.saved + at.in_series(L::STATES + B::PORTS_AT, t), at.series);
    load<B::OUTPUTS>(d_out[i].at, a.d_outputs + at.in_series(B::OUTPUTS_AT, t), at.series);
  };
  const auto first_row = [&](auto product) { return group * (decltype(product)::From::PADDED / L::GROUPS); };
  const auto column = [&](auto product, int n) {
    using P = decltype(product);
    return a.weights + P::WEIGHTS_AT + first_row(product) * P::To::PADDED + n;
  };

  for (int i = threadIdx.x; i < L::TAPPED; i += L::GROUPS * L::COLUMNS) taps[i] = 0;
  ST_EACH_LANE at_lane<L>(lane, ANY_LEVEL, [&](auto block, int n) {
    using B = decltype(block);
    each(typename L::Products(), [&](auto product) {
      using P = decltype(product);
      if constexpr (SAME<typename P::To, B>) load<P::CACHED>(cached[i].at + P::CACHED_AT, column(product, n), B::PADDED);
    });
    if (group > 0 || n >= B::WIDTH) return;
    const Place<B> at(a.trials, a.steps, n);
    load<B::CONSTANTS>(k[i].at, a.constants + B::CONSTANTS_AT + n, B::WIDTH);
    load<B::STATES>(ds[i].at, a.d_last_state + at.in_planes(B::STATES_AT), at.plane);
    fetch(block, i, n, length - 1);
  });
  __syncthreads();

  for (int t = length - 1; t >= 0; --t) ST_UNROLL for (int level = L::LEVELS - 1; level >= 0; --level) {
    ST_EACH_LANE at_lane<L>(lane, level, [&](auto block, int n) {
      using B = decltype(block);
      share[i] = {};
      each(typename L::Products(), [&](auto product) {
        using P = decltype(product);
        if constexpr (SAME<typename P::To, B> && P::IS_DENSE)
          share[i].at[P::PLACE] +=
              dense_share<L, P>(taps + P::TAP_AT + first_row(product), column(product, n), cached[i].at + P::CACHED_AT);
        else if constexpr (SAME<typename P::To, B>)
          share[i].at[P::PLACE] += listed_share<L, P>(group, n, taps + P::TAP_AT, a.weights, a.tables);
      });
      shares.template give<B::OUTPUTS>(group, lane, share[i].at);
    });
    __syncthreads();
    ST_EACH_LANE at_lane<L>(lane, level, [&](auto block, int n) {
      using B = decltype(block);
      if (group > 0 || n >= B::WIDTH) return;
      const Place<B> at(a.trials, a.steps, n);
      Values<B::PORTS> d_in;
      shares.template add_to<B::OUTPUTS>(d_out[i].at, lane, share[i].at);
      B::backward(k[i].at, s[i].at, in[i].at, ds[i].at, d_out[i].at, d_in.at, dk[i].at);
      d_in.store(a.d_currents + at.in_series(B::PORTS_AT, t), at.series);
      each(typename L::Taps(), [&](auto tap) {
        using T = decltype(tap);
        if constexpr (SAME<typename T::Of, B>) {
          Real value = T::LAG ? 0 : d_in.at[T::PLACE];
          if (T::LAG && t + T::LAG < length)  // This thread wrote it.
            value = a.d_currents[at.in_series(B::PORTS_AT, t + T::LAG) + T::PLACE * at.series];
          taps[T::AT + n] = value;
        }
      });
      fetch(block, i, n, t - 1);  // It arrives during the next product.
    });
    __syncthreads();
  }

  ST_EACH_LANE at_lane<L>(lane, ANY_LEVEL, [&](auto block, int n) {
    using B = decltype(block);
    if (group > 0 || n >= B::WIDTH) return;
    const Place<B> at(a.trials, a.steps, n);
    store<B::STATES>(a.d_first_state + at.in_planes(B::STATES_AT), at.plane, ds[i].at);
    store<B::CONSTANTS>(a.d_constants + at.in_planes(B::CONSTANTS_AT), at.plane, dk[i].at);
    clear<B::PORTS>(a.d_currents + at.in_series(B::PORTS_AT, 0), at.plane, length, a.steps);
  });
}

}  // namespace
