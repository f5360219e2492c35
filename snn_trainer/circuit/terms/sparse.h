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

  // The processor cannot foresee which senders fire, and looks ahead only some way into each one's synapses.
  ST_INLINE void fetch(int first, int end) const {
    for (int s = first; s < std::min(end, first + 112) + 15; s += 16)
      __builtin_prefetch(weights.data + s, 0, 2), __builtin_prefetch(receivers_ + s, 0, 2);
  }

  // Calls body(step, row, first synapse, end, value) for each sender that is not silent.
  template <class Body>
  ST_INLINE void for_senders(const Signal& sent, const Steps& steps, Body body) const {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        const Frame& frame = sent.at(t - delay);
        if (!frame.is_dense()) frame.for_each(row, [&](int i, float) { fetch(starts_[i], starts_[i + 1]); });
        frame.for_each(row, [&](int i, float x) { body(t, row, starts_[i], starts_[i + 1], x); });
      }
  }

  // Silent senders have a gradient too, so every synapse is visited: once, with the trials side by side in a vector.
  template <class Trials>
  void pull_back_together(Matrix d_sent, ConstMatrix d_port, int rows, float* scratch) const {
    constexpr int TRIALS = sizeof(Trials) / sizeof(float);
    Trials* const d = reinterpret_cast<Trials*>(scratch);
    for (int j = 0; j < width; ++j)
      ST_UNROLL for (int row = 0; row < TRIALS; ++row)
        scratch[ptrdiff_t(j) * TRIALS + row] = d_port[std::min(row, rows - 1)][j];
    const float* const w = weights.data;
    const int32_t* const receivers = receivers_;
    for (int i = 0; i < source_width; ++i) {
      Trials sums[4] = {};
      int s = starts_[i];
      const int end = starts_[i + 1];
      for (; s + 4 <= end; s += 4) ST_UNROLL for (int k = 0; k < 4; ++k) sums[k] += w[s + k] * d[receivers[s + k]];
      for (; s < end; ++s) sums[0] += w[s] * d[receivers[s]];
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

  size_t scratch_size(int) const override { return size_t(width) * GROUP; }

  // The sums are made in the order of a dense product's, and so round as those of the masked matrix do.
  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    int64_t cost = 0;
    for_senders(sent, steps, [&](int t, int row, int first, int end, float x) {
      float* const out = port.at(t)[row];
      const float* const w = weights.data;
      const int32_t* const receivers = receivers_;
      _Pragma("GCC unroll 4") for (int s = first; s < end; ++s)
        out[receivers[s]] = multiply_add(x, w[s], out[receivers[s]]);
      cost += end - first;
    });
    return cost;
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

  void add_gradient(Matrix d_weights, const Signal& sent, Frames d_port, const Steps& steps) const override {
    for_senders(sent, steps, [&](int t, int row, int first, int end, float x) {
      const float* const d = d_port.at(t)[row];
      float* const out = d_weights.data;
      const int32_t* const receivers = receivers_;
      _Pragma("GCC unroll 4") for (int s = first; s < end; ++s) out[s] = multiply_add(x, d[receivers[s]], out[s]);
    });
  }
};
#endif
