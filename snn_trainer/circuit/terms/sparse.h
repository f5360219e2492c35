// A product by a list of synapses. Its table says where each sender's synapses start, and then lists their receivers.
#ifdef ST_EXPORT
template <int WIDTH, int STEPS>
void Sparse(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t* starts, const float* weights) {
  const float* x = source.ago(delay);
  const int32_t* receivers = starts + WIDTH + 1;
  for (int32_t i = 0; i < WIDTH; ++i)
    if (x[i] != 0)
      for (int32_t s = starts[i]; s < starts[i + 1]; ++s) to.values[receivers[s]] += x[i] * weights[s];
}
#else
class Sparse : public Term {
 protected:
  const int32_t *const starts_, *const receivers_;

  // For the backward pass, each sender's synapses are filled up to whole bunches by some that lead to a row of zeros.
  static constexpr int BUNCH = 8;
  struct Synapse {
    uint32_t place;  // Four times the receiver, which an address can be made of with no further instruction.
    float weight;
  };
  const Synapse* listed_ = nullptr;

  static int filled(int synapses) { return (synapses + BUNCH - 1) / BUNCH * BUNCH; }

  template <class Trials>
  static ST_INLINE Trials add_scaled(Trials sum, float weight, Trials values) {
#if defined(__FMA__)
    if constexpr (sizeof(Trials) == 32) return _mm256_fmadd_ps(_mm256_set1_ps(weight), values, sum);
    else return _mm_fmadd_ps(_mm_set1_ps(weight), values, sum);
#else
    return sum + weight * values;
#endif
  }

  // The processor cannot foresee which senders fire, and looks ahead only some way into each one's synapses.
  ST_INLINE void fetch(const float* values, int first, int end) const {
    for (int s = first; s < std::min(end, first + 112) + 15; s += 16)
      __builtin_prefetch(values + s, 0, 2), __builtin_prefetch(receivers_ + s, 0, 2);
  }

  // Calls body(step, row, first synapse, end, value) for each sender that is not silent. It will need `values`.
  template <class Body>
  ST_INLINE void for_senders(ConstMatrix values, const Signal& sent, const Steps& steps, Body body) const {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        const Frame& frame = sent.at(t - delay);
        if (!frame.is_dense()) frame.for_each(row, [&](int i, float) { fetch(values[row], starts_[i], starts_[i + 1]); });
        frame.for_each(row, [&](int i, float x) { body(t, row, starts_[i], starts_[i + 1], x); });
      }
  }

  // `by_trial` has a row of weights for each trial. The sums are made in the order of a dense product's, and so round
  // as those of the masked matrix do.
  int64_t add_with(ConstMatrix by_trial, Frames port, const Signal& sent, const Steps& steps) const {
    int64_t cost = 0;
    for_senders(by_trial, sent, steps, [&](int t, int row, int first, int end, float x) {
      float* const out = port.at(t)[row];
      const float* const w = by_trial[row];
      const int32_t* const receivers = receivers_;
      _Pragma("GCC unroll 4") for (int s = first; s < end; ++s)
        out[receivers[s]] = multiply_add(x, w[s], out[receivers[s]]);
      cost += end - first;
    });
    return cost;
  }

  // Silent senders have a gradient too, so every synapse is visited: once, with the trials side by side in a vector.
  template <class Trials>
  void pull_back_together(Matrix d_sent, ConstMatrix d_port, int rows, float* scratch) const {
    constexpr int TRIALS = sizeof(Trials) / sizeof(float);
    Trials* const d = reinterpret_cast<Trials*>(scratch);
    for (int j = 0; j < width; ++j)
      ST_UNROLL for (int row = 0; row < TRIALS; ++row)
        scratch[ptrdiff_t(j) * TRIALS + row] = d_port[std::min(row, rows - 1)][j];
    d[width] = Trials{};
    const Synapse* synapse = listed_;
    for (int i = 0; i < source_width; ++i) {
      Trials sums[4] = {};
      for (const Synapse* const end = synapse + filled(starts_[i + 1] - starts_[i]); synapse != end; synapse += BUNCH) {
        __builtin_prefetch(synapse + 16 * BUNCH);
        ST_UNROLL for (int k = 0; k < BUNCH; ++k) {
          const Trials slope = *reinterpret_cast<const Trials*>(scratch + size_t(synapse[k].place) * (TRIALS / 4));
          sums[k % 4] = add_scaled(sums[k % 4], synapse[k].weight, slope);
        }
      }
      const Trials total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      for (int row = 0; row < rows; ++row) d_sent[row][i] += total[row];
    }
  }

 public:
  Sparse(const Connection& connection, Numbers&)
      : Term(connection), starts_(table), receivers_(table + source_width + 1) {
    uint32_t last = 0;
    const int32_t* receiver = receivers_;
    const int32_t* const end = receivers_ + starts_[source_width];
    Mask is_outside{};
    for (; end - receiver >= LANES; receiver += LANES) is_outside |= (Bits)load(receiver) >= uint32_t(width);
    for (; receiver < end; ++receiver) last = std::max(last, uint32_t(*receiver));
    if (last >= uint32_t(width) || nonzero(choose(is_outside, splat(1), Real{})) ||
        !std::is_sorted(starts_, starts_ + source_width + 1))
      throw std::runtime_error("A sparse projection's synapses are out of order, or lead outside its target.");
  }

  size_t scratch_size(int) const override { return size_t(width + 1) * GROUP; }

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    return add_with({weights.data, 0}, port, sent, steps);
  }

  void prepare_pull_back(Scratch& scratch) override {
    Synapse* next = scratch.take<Synapse>(starts_[source_width] + size_t(BUNCH) * source_width);
    listed_ = next;
    for (int i = 0; i < source_width; ++i) {
      Synapse* const end = next + filled(starts_[i + 1] - starts_[i]);
      for (int s = starts_[i]; s < starts_[i + 1]; ++s) *next++ = {4 * uint32_t(receivers_[s]), weights.data[s]};
      while (next != end) *next++ = {4 * uint32_t(width), 0};
    }
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    constexpr int MOST = std::min(GROUP, LANES);
    typedef float Many __attribute__((vector_size(4 * MOST)));
    typedef float Four __attribute__((vector_size(4 * 4)));
    for (int t = steps.first; t < steps.end; ++t)
      for (int first = 0; first < steps.alive[t]; first += MOST) {
        const int rows = std::min(steps.alive[t] - first, MOST);
        const Matrix out = d_sent.at(t - delay).from(first), d = d_port.at(t).from(first);
        if (rows > 4) pull_back_together<Many>(out, d, rows, steps.scratch);
        else pull_back_together<Four>(out, d, rows, steps.scratch);
      }
  }

  Targets targets() const override { return {starts_[source_width], receivers_}; }

  void add_gradient(Matrix d_weights, const Signal& sent, Frames d_port, const Steps& steps) const override {
    for_senders({d_weights.data, 0}, sent, steps, [&](int t, int row, int first, int end, float x) {
      const float* const d = d_port.at(t)[row];
      float* const out = d_weights.data;
      const int32_t* const receivers = receivers_;
      _Pragma("GCC unroll 4") for (int s = first; s < end; ++s) out[s] = multiply_add(x, d[receivers[s]], out[s]);
    });
  }
};
#endif
