// One neuron in one thread: what the generated cells are written in, and the arrays that the time loops work on.
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#define ST_INLINE __device__ __forceinline__
#define ST_UNROLL _Pragma("unroll")

namespace {

using Real = float;
using Mask = bool;

ST_INLINE Real splat(float x) { return x; }
ST_INLINE Real choose(Mask where, Real yes, Real no) { return where ? yes : no; }
ST_INLINE Mask negate(Mask where) { return !where; }
ST_INLINE Real multiply_add(Real a, Real b, Real c) { return fmaf(a, b, c); }

namespace op {
#define ST_SINGLE(name) \
  ST_INLINE Real name(Real x) { return name##f(x); }
ST_SINGLE(atan) ST_SINGLE(ceil) ST_SINGLE(cos) ST_SINGLE(cosh) ST_SINGLE(erf) ST_SINGLE(exp) ST_SINGLE(expm1)
ST_SINGLE(floor) ST_SINGLE(log) ST_SINGLE(log1p) ST_SINGLE(sin) ST_SINGLE(sinh) ST_SINGLE(sqrt) ST_SINGLE(tan)
ST_SINGLE(tanh)
ST_INLINE Real abs(Real x) { return fabsf(x); }
ST_INLINE Real fmod(Real x, Real y) { return fmodf(x, y); }
ST_INLINE Real pow(Real x, Real y) { return powf(x, y); }
}  // namespace op

// A "plane" is one (trials, neurons) array, and a "series" is a plane for each step. Each array below holds the first
// block's values, then the second's, and so on.
struct Forward {
  const float* constants;  // (CONSTANTS, neurons)
  const float* weights;    // Each product's: a matrix (from, to), padded with zeros to whole warps, or a list.
  const int32_t* tables;   // For each list: where each summing neuron's synapses start, and then whom they read.
  const float* currents;   // A series a port.
  const int32_t* lengths;  // (trials,), none above `steps`
  const float* first_state;  // A plane a state.
  float* outputs;  // A series an output.
  float* last_state;
  float* saved;  // For the backward pass; null if there is to be none.
  int steps, trials;
};

struct Backward {
  const float* constants;
  const float* weights;  // Transposed, as are the tables.
  const int32_t* tables;
  const float* currents;  // Feed-forward blocks only.
  const int32_t* lengths;
  const float* saved;
  const float* d_outputs;
  const float* d_last_state;
  float* d_currents;
  float* d_first_state;
  float* d_constants;  // A plane a constant. XLA sums over the trials, so no atomics are needed.
  int steps, trials;
};

// N values of one neuron, which lie `stride` apart in memory.
template <int N>
ST_INLINE void load(Real* to, const float* from, size_t stride) {
  ST_UNROLL for (int i = 0; i < N; ++i) to[i] = from[i * stride];
}

template <int N>
ST_INLINE void store(float* to, size_t stride, const Real* from) {
  ST_UNROLL for (int i = 0; i < N; ++i) to[i * stride] = from[i];
}

// The same, in registers.
template <int N>
struct Values {
  Real at[N > 0 ? N : 1] = {};

  ST_INLINE void load(const float* from, size_t stride) { ::load<N>(at, from, stride); }
  ST_INLINE void store(float* to, size_t stride) const { ::store<N>(to, stride, at); }
};

// XLA hands over buffers that hold anything, so what a trial leaves unused is cleared, in each of N series.
template <int N>
ST_INLINE void clear(float* column, size_t plane, size_t begin, size_t end) {
  for (size_t i = begin; i < end; ++i) Values<N>().store(column + i * plane, end * plane);
}

}  // namespace
