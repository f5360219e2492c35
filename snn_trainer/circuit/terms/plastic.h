// A product by weights that each trial has to itself, and their change by a generated rule. It has no backward pass.
#ifndef ST_EXPORT
class Plastic : public Sparse {
  static constexpr int AT_ONCE = 64, ROW = padded(AT_ONCE);  // ROW is VISITED_AT_ONCE in plastic.py.
  static constexpr int LOW = 0, HIGH = 1, PRE = 2;           // The rule's first ports.
  // The synapses' traces are stored as they would be had they not decayed, and are brought up to date this often.
  static constexpr int PERIOD = 16;

  const int of_senders_, triggers_, constants_, traces_, changes_first_, ports_, synapses_;
  const int32_t *const receiver_starts_, *const by_receiver_, *const senders_by_receiver_;
  const float *const decays_, *const low_, *const high_;

  // Gathers synapses into rows, hands those to the rule, and puts the results back.
  class Visit {
    const Plastic& term_;
    float* const state_;
    const float* const* const signals_;  // A row of each port's signal, from PRE on.
    const float* const scales_;          // From each stored state to its value.
    float* const rows_;                  // The states, and then the ports.
    float** const ports_;
    int32_t places_[AT_ONCE], senders_[AT_ONCE], receivers_[AT_ONCE];
    int count_ = 0;

    void gather(float* to, const float* from, const int32_t* places, float scale = 1) const {
      for (int n = 0; n < count_; ++n) to[n] = scale * from[places[n]];
    }

   public:
    Visit(const Plastic& term, float* state, const float* const* signals, const float* scales, float* rows,
          float** ports)
        : term_(term), state_(state), signals_(signals), scales_(scales), rows_(rows), ports_(ports) {
      for (int port = 0; port < term.ports_; ++port) ports[port] = rows + (1 + term.traces_ + port) * ROW;
    }

    ST_INLINE void operator()(int synapse, int sender, int receiver) {
      places_[count_] = synapse, senders_[count_] = sender, receivers_[count_] = receiver;
      if (++count_ == AT_ONCE) finish();
    }

    void finish() {
      if (!count_) return;
      const ptrdiff_t synapses = term_.synapses_;
      for (int k = 0; k <= term_.traces_; ++k) gather(rows_ + k * ROW, state_ + k * synapses, places_, scales_[k]);
      gather(ports_[LOW], term_.low_, places_);
      gather(ports_[HIGH], term_.high_, places_);
      for (int port = PRE; port < term_.ports_; ++port)
        gather(ports_[port], signals_[port - PRE], port - PRE <= term_.of_senders_ ? senders_ : receivers_);
      const Matrix rows{rows_, 0};
      const ForwardCall call{AT_ONCE, 1, term_.weights.data, ports_, rows, rows, nullptr, false};
      term_.kernel.forward(&call);
      for (int k = 0; k <= term_.traces_; ++k) {
        const float inverse = 1 / scales_[k];
        for (int n = 0; n < count_; ++n) state_[k * synapses + places_[n]] = inverse * rows_[k * ROW + n];
      }
      count_ = 0;
    }
  };

  void advance_trial(int row, int t, const Steps& steps) const {
    float* scratch = steps.scratch;
    const auto take = [&](size_t floats) { return std::exchange(scratch, scratch + padded(floats)); };
    auto** const signals = reinterpret_cast<const float**>(take(2 * ports_));
    auto** const ports = reinterpret_cast<float**>(take(2 * ports_));
    const auto frame = [&](int i) -> const Frame& {
      return i ? steps.signals[watched[i - 1]].at(t) : steps.signals[source].at(t - delay);
    };
    for (int i = 0; i < ports_ - PRE; ++i) {
      float* const room = take(frame(i).width);
      if (!frame(i).is_dense()) frame(i).copy_row(row, room);
      signals[i] = frame(i).is_dense() ? frame(i).values[row] : room;
    }
    float* const scales = take(1 + traces_);
    std::fill_n(scales, 1 + traces_, 1.f);
    for (int k = 0; k < traces_; ++k)
      for (int ago = 0; ago <= t % PERIOD; ++ago) scales[k + 1] *= decays_[k];

    float* const own = steps.state[row] + state;
    Visit visit(*this, own, signals, scales, take((1 + traces_ + ports_) * ROW), ports);
    const auto from_sender = [&](int i, float) {
      for (int s = starts_[i]; s < starts_[i + 1]; ++s) visit(s, i, receivers_[s]);
    };
    const int pre = changes_first_, post = 1 + of_senders_;
    if (triggers_ > 1 && std::count(signals[post + 1], signals[post + 1] + width, 0.f) < width / 2 + 1) {
      for (int i = 0; i < source_width; ++i) from_sender(i, 0);  // Most change, and this order is the quickest.
    } else {
      frame(pre).for_each(row, from_sender);
      for (int trigger = post; trigger < post + triggers_; ++trigger)
        frame(trigger).for_each(row, [&](int j, float) {
          if (trigger > post && signals[post][j] != 0) return;
          for (int n = receiver_starts_[j]; n < receiver_starts_[j + 1]; ++n)
            if (const int i = senders_by_receiver_[n]; signals[pre][i] == 0) visit(by_receiver_[n], i, j);
        });
    }
    visit.finish();
    for (int k = 1; k <= traces_ && ((t + 1) % PERIOD == 0 || t + 1 == steps.count); ++k)
      for (float *trace = own + ptrdiff_t(k) * synapses_, *end = trace + synapses_; trace < end; trace += LANES)
        store_first(int(end - trace), trace, scales[k] * load_first(int(end - trace), trace));
  }

  void change(const Steps& steps) const {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) advance_trial(row, t, steps);
  }

 public:
  Plastic(const Connection& connection, Numbers& numbers)
      : Sparse(connection, numbers), of_senders_(numbers.next()), triggers_(numbers.next()), constants_(numbers.next()),
        traces_(numbers.next()), changes_first_(numbers.next()), ports_(PRE + 1 + int(watched.size())),
        synapses_(starts_[source_width]), receiver_starts_(receivers_ + synapses_),
        by_receiver_(receiver_starts_ + width + 1), senders_by_receiver_(by_receiver_ + synapses_),
        decays_(weights.data + constants_ * ROW), low_(decays_ + traces_), high_(low_ + synapses_) {}

  size_t scratch_size(int) const override {
    return size_t(ports_) * padded(std::max(source_width, width)) + (4 + 2 * (traces_ + ports_)) * ROW;
  }

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    if (changes_first_) change(steps);
    return add_with({steps.state.data + state, steps.state.stride}, port, sent, steps);
  }

  void advance(const Steps& steps) const override {
    if (!changes_first_) change(steps);
  }
};
#endif
