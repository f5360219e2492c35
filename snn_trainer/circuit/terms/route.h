// The terms that take each neuron's value on its own: to another place, or through a filter in time.
#ifdef ST_EXPORT
template <int WIDTH, int STEPS>
void Route(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t* numbers, const float*) {
  const float* x = source.ago(delay);
  const int32_t* run = numbers + 1;  // Each is (from, to, count).
  for (int32_t left = numbers[0]; left > 0; --left, run += 3)
    for (int32_t i = 0; i < run[2]; ++i) to.values[run[1] + i] += x[run[0] + i];
}

template <int WIDTH, int STEPS>
void Filter(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t* numbers, const float* kernel) {
  for (int32_t tap = 0; tap < numbers[0]; ++tap, kernel += WIDTH) {
    const float* x = source.ago(delay + tap);
    for (int32_t i = 0; i < WIDTH; ++i) to.values[i] += kernel[i] * x[i];
  }
}
#else
class Route : public Term {
  struct Pair {
    int from, to;
  };
  std::vector<Pair> registers_, singles_;  // Together, all that is passed on.
  std::vector<int> receivers_, first_receivers_;  // The same, by sender.

 public:
  Route(const Connection& connection, Numbers& numbers) : Term(connection), first_receivers_(source_width + 2) {
    std::vector<Pair> pairs;
    for (int runs = numbers.next(); runs > 0; --runs) {
      const int from = numbers.next(), to = numbers.next(), count = numbers.next();
      // A last, partial register is whole where both sides end with it: only their padding follows.
      const int rest = from + count == source_width && to + count == width && (from | to) % LANES == 0 ? 1 : LANES;
      int i = 0;
      for (; i + rest <= count; i += LANES) registers_.push_back({from + i, to + i});
      for (; i < count; ++i) singles_.push_back({from + i, to + i});
      for (i = 0; i < count; ++i) pairs.push_back({from + i, to + i});
    }
    receivers_.resize(pairs.size());
    auto each = [&](auto visit) { for (const Pair pair : pairs) visit(pair.from, pair.to); };
    sort_by_key(first_receivers_.data(), source_width, each, [&](int place, int to) { receivers_[place] = to; });
  }

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    for (int t = steps.first; t < steps.end; ++t) {
      const Frame& frame = sent.at(t - delay);
      const Matrix out = port.at(t);
      if (!frame.is_dense()) {
        for (const Event event : frame.events(steps.alive[t]))
          for (int i = first_receivers_[event.index()]; i < first_receivers_[event.index() + 1]; ++i)
            out[event.row()][receivers_[i]] += event.value;
        continue;
      }
      for (int row = 0; row < steps.alive[t]; ++row) {
        const float* from = frame.values[row];
        for (const Pair pair : registers_) add_to(out[row] + pair.to, load(from + pair.from));
        for (const Pair pair : singles_) out[row][pair.to] += from[pair.from];
      }
    }
    return 0;
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        float* out = d_sent.at(t - delay)[row];
        const float* d = d_port.at(t)[row];
        for (const Pair pair : registers_) add_to(out + pair.from, load(d + pair.to));
        for (const Pair pair : singles_) out[pair.from] += d[pair.to];
      }
  }
};

class Filter : public Term {
  const int length_;

 public:
  Filter(const Connection& connection, Numbers& numbers) : Term(connection), length_(numbers.next()) {}

  // With one tap, as after batch norm, that takes one pass.
  int64_t add_to_bias(Frames port, const float* bias, const Signal& sent, const Steps& steps) const override {
    int64_t cost = 0;
    for (int t = steps.first; t < steps.end; ++t) {
      const Frame& frame = sent.at(t - delay);
      if (length_ > 1 || !frame.is_dense()) {
        cost += Term::add_to_bias(port, bias, sent, steps.only(t));
        continue;
      }
      for (int row = 0; row < steps.alive[t]; ++row) {
        const float *kernel = weights.data, *x = frame.values[row];
        float* out = port.at(t)[row];
        for (int i = 0, end = width; i < end; i += LANES)
          store(out + i, load(bias + i) + load(kernel + i) * load(x + i));
      }
    }
    return cost;
  }

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    int64_t cost = 0;
    for (int t = steps.first; t < steps.end; ++t)
      for (int k = 0; k < length_; ++k) {
        const Frame& frame = sent.at(t - delay - k);
        const Matrix out = port.at(t);
        const float* kernel = weights[k];
        if (!frame.is_dense()) {
          cost += frame.starts[steps.alive[t]];
          for (const Event event : frame.events(steps.alive[t]))
            out[event.row()][event.index()] += kernel[event.index()] * event.value;
          continue;
        }
        cost += steps.alive[t] * vectors_in(width);
        for (int row = 0; row < steps.alive[t]; ++row)
          for (int i = 0; i < width; i += LANES) add_to(out[row] + i, load(kernel + i) * load(frame.values[row] + i));
      }
    return cost;
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    for (int t = steps.first; length_ == 1 && t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        const float *kernel = weights.data, *d = d_port.at(t)[row];
        float* out = d_sent.at(t - delay)[row];
        for (int i = 0, end = width; i < end; i += LANES) add_to(out + i, load(kernel + i) * load(d + i));
      }
    for (int i = 0; length_ > 1 && i < width; i += LANES)
      for (int time = steps.first - length_ + 1; time < steps.end; ++time) {
        const int first = std::max(time, steps.first), end = std::min(time + length_, steps.end);
        Real sum[GROUP] = {};
        for (int t = first; t < end; ++t) {
          const Real kernel = load(weights[t - time] + i);
          const ConstMatrix d = d_port.at(t).from(0, i);
          ST_UNROLL for (int row = 0; row < GROUP; ++row)
            if (row < steps.alive[t]) sum[row] = multiply_add(kernel, load(d[row]), sum[row]);
        }
        ST_UNROLL for (int row = 0; row < GROUP; ++row)
          if (row < steps.alive[first]) add_to(d_sent.at(time - delay)[row] + i, sum[row]);
      }
  }

  void add_gradient(Matrix d_weights, const Signal& sent, Frames d_port, const Steps& steps) const override {
    for (int t = steps.first; t < steps.end; ++t)
      for (int k = 0; k < length_; ++k) {
        const Frame& frame = sent.at(t - delay - k);
        const ConstMatrix d = d_port.at(t);
        float* out = d_weights[k];
        if (!frame.is_dense()) {
          for (const Event event : frame.events(steps.alive[t]))
            out[event.index()] += d[event.row()][event.index()] * event.value;
          continue;
        }
        for (int row = 0; row < steps.alive[t]; ++row)
          for (int i = 0; i < width; i += LANES) add_to(out + i, load(d[row] + i) * load(frame.values[row] + i));
      }
  }
};
#endif
