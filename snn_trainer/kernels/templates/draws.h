// Dropout and noise: the hash of draws.py.
#pragma once
#include "simd.h"

namespace {

constexpr uint32_t GOLDEN = 0x9E3779B9u;
constexpr float LEVELS = 1 << 24;

template <class T>
ST_INLINE T mix(T x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

// The draws of one trial at one step, a register of neurons at a time.
class Draws {
  Bits counter_;

 public:
  Draws(uint32_t key, uint32_t step, uint32_t stream) {
    const uint32_t row = mix(key ^ mix(step * GOLDEN + stream));
    for (int lane = 0; lane < LANES; ++lane) counter_[lane] = row + lane * GOLDEN;
  }
  ST_INLINE Bits next() {
    const Bits bits = mix(counter_);
    counter_ += LANES * GOLDEN;
    return bits;
  }
};

inline void drop(float* values, int size, int level, Draws draws) {
  const Real scale = splat(LEVELS / (LEVELS - level));
  for (int i = 0; i < size; i += LANES)
    store(values + i, choose((Mask)(draws.next() >> 8) >= level, load(values + i) * scale, Real{}));
}

ST_INLINE Real uniform(Bits bits) { return __builtin_convertvector((Mask)(bits >> 8) + 1, Real) * (1 / LEVELS); }

// For normal floats only: x = 2^n m with m near 1, and ln(m) = 2 atanh((m - 1) / (m + 1)).
ST_INLINE Real logarithm(Real x) {
  const Mask n = ((Mask)x - 0x3f3504f3) >> 23;
  const Real m = (Real)((Bits)x - ((Bits)n << 23)), s = (m - 1) / (m + 1);
  return __builtin_convertvector(n, Real) * 0.69314718f + s * op::polynomial(s * s, {2.f / 7, 2.f / 5, 2.f / 3, 2.f});
}

inline void add_noise(float* values, int size, float deviation, Draws draws) {
  for (int i = 0; i < size; i += LANES) {
    const Bits bits = draws.next();
    const Real angle = (uniform(mix(bits)) - 0.5f) * 3.14159265f;
    const Real sine =
        angle * op::polynomial(angle * angle, {-1.f / 39916800, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f});
    store(values + i, load(values + i) + deviation * op::sqrt(-2 * logarithm(uniform(bits))) * sine);
  }
}

}  // namespace
