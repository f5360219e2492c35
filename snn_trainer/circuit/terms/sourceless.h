// The terms that read no signal: random draws, by the hash of draws.py, and the time.
#ifdef ST_EXPORT
inline uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

inline uint32_t draw(Moment now, uint32_t stream, uint32_t neuron) {
  const uint32_t golden = 0x9E3779B9u;
  return mix(mix(now.key ^ mix(now.step * golden + stream)) + neuron * golden);
}

const float LEVELS = 16777216;

inline void Uniform(Target to, Moment now, const int32_t* numbers) {
  for (int32_t i = 0; i < to.width; ++i) to.values[i] += (draw(now, numbers[0], i) >> 8) / LEVELS;
}

inline void Normal(Target to, Moment now, const int32_t* numbers) {
  float deviation;
  memcpy(&deviation, numbers + 1, sizeof deviation);
  for (int32_t i = 0; i < to.width; ++i) {
    const uint32_t bits = draw(now, numbers[0], i);
    const float radius = ((bits >> 8) + 1) / LEVELS;
    const float angle = ((mix(bits) >> 8) + 1) / LEVELS;
    to.values[i] += deviation * sqrtf(-2 * logf(radius)) * sinf(3.14159265f * (angle - 0.5f));
  }
}

inline void PoissonCounts(Target to, Moment now, const int32_t* numbers) {
  float weight;
  memcpy(&weight, numbers + 1, sizeof weight);
  for (int32_t i = 0; i < to.width; ++i) {
    const int32_t level = draw(now, numbers[0], i) >> 8;
    int32_t more = 0;
    while (more < numbers[3] && level >= numbers[4 + more]) ++more;
    to.values[i] += weight * (numbers[2] + more);
  }
}

inline void Clock(Target to, Moment now, const int32_t*) {
  for (int32_t i = 0; i < to.width; ++i) to.values[i] += now.step;
}
#else
constexpr uint32_t GOLDEN = 0x9E3779B9u;
constexpr float LEVELS = 1 << 24;

template <class T>
ST_INLINE T mix(T x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

ST_INLINE Real level(Bits bits) { return __builtin_convertvector((Mask)(bits >> 8), Real); }

// For normal floats only: x = 2^n m with m near 1, and ln(m) = 2 atanh((m - 1) / (m + 1)).
ST_INLINE Real logarithm(Real x) {
  const Mask n = ((Mask)x - 0x3f3504f3) >> 23;
  const Real m = (Real)((Bits)x - ((Bits)n << 23)), s = (m - 1) / (m + 1);
  return __builtin_convertvector(n, Real) * 0.69314718f + s * op::polynomial(s * s, {2.f / 7, 2.f / 5, 2.f / 3, 2.f});
}

// Adds draw(bits) for each trial, step and register of neurons.
template <class Draw>
ST_INLINE void add_draws(Frames port, int width, uint32_t stream, const Steps& steps, Draw draw) {
  Bits lanes;
  for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane * GOLDEN;
  for (int t = steps.first; t < steps.end; ++t)
    for (int row = 0; row < steps.alive[t]; ++row) {
      Bits counter = lanes + mix(steps.keys[row] ^ mix(uint32_t(steps.origin + t) * GOLDEN + stream));
      float* out = port.at(t)[row];
      for (int i = 0; i < width; i += LANES, counter += LANES * GOLDEN) add_to(out + i, draw(mix(counter)));
    }
}

class Uniform : public Term {
  const uint32_t stream_;

 public:
  Uniform(const Connection& connection, Numbers& numbers) : Term(connection), stream_(numbers.next()) {}

  int64_t add(Frames port, const Signal&, const Steps& steps) const override {
    add_draws(port, width, stream_, steps, [](Bits bits) { return level(bits) * (1 / LEVELS); });
    return 0;
  }
};

class Normal : public Term {
  const uint32_t stream_;
  const float scale_;

 public:
  Normal(const Connection& connection, Numbers& numbers)
      : Term(connection), stream_(numbers.next()), scale_(numbers.next_float()) {}

  int64_t add(Frames port, const Signal&, const Steps& steps) const override {
    add_draws(port, width, stream_, steps, [scale = scale_](Bits bits) {
      const Real angle = ((level(mix(bits)) + 1) * (1 / LEVELS) - 0.5f) * 3.14159265f;
      const Real sine =
          angle * op::polynomial(angle * angle, {-1.f / 39916800, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f});
      return scale * op::sqrt(-2 * logarithm((level(bits) + 1) * (1 / LEVELS))) * sine;
    });
    return 12 * vectors_in(width) * steps.alive[steps.first] * (steps.end - steps.first);
  }
};

class PoissonCounts : public Term {
  const uint32_t stream_;
  const float weight_;
  const int fewest_;
  std::vector<int32_t> levels_;

 public:
  PoissonCounts(const Connection& connection, Numbers& numbers)
      : Term(connection), stream_(numbers.next()), weight_(numbers.next_float()), fewest_(numbers.next()),
        levels_(numbers.next()) {
    for (int32_t& level : levels_) level = numbers.next();
  }

  int64_t add(Frames port, const Signal&, const Steps& steps) const override {
    add_draws(port, width, stream_, steps, [this](Bits bits) {
      Mask count = Mask{} + fewest_;
      for (const int32_t level : levels_) count -= (Mask)(bits >> 8) >= level;  // True is -1.
      return weight_ * __builtin_convertvector(count, Real);
    });
    return int64_t(levels_.size()) * vectors_in(width) * steps.alive[steps.first] * (steps.end - steps.first);
  }
};

class Clock : public Term {
 public:
  Clock(const Connection& connection, Numbers&) : Term(connection) {}

  int64_t add(Frames port, const Signal&, const Steps& steps) const override {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row)
        for (int i = 0; i < width; i += LANES) add_to(port.at(t)[row] + i, splat(float(steps.origin + t)));
    return 0;
  }
};
#endif
