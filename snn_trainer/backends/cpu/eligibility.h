// e-prop's traces, carried through one trial a tile at a time. backends/eligibility.py says what they are.
//
// A neuron's steps over a tile are composed by passes backward through its cell alone: one from the learning signal,
// and one from each of its states at the tile's end. Each gives a factor on the traces so far, and what to add to them.
#include "tile.h"

class EligibilityTile : public Tile {
  std::vector<Frames> learning_;  // For each signal.
  std::vector<const float*> d_outputs_;
  // What the passes through a block have found, with a row for each.
  std::vector<Frames> d_ports_;
  std::vector<Matrix> d_ports_now_;
  Matrix d_first_state_;
  Matrix d_own_;  // Laid out as the block's biases and constants are in the parameters.
  Real* earlier_;

  template <class Body>
  static ST_INLINE void for_vectors(int width, Body body) {
    for (int i = 0; i < width; i += LANES) body(i);
  }

  void start_learning_signals(const float* d_counts) {
    for (size_t i = Program::INPUT + 1; i < learning_.size(); ++i) {
      const Wire& wire = program_.wires[i];
      const float* kept = wire.kept < 0 ? nullptr : batch_.kept[wire.kept];
      for (int t = 0; t < steps_.end; ++t)
        for_vectors(wire.width, [&](int j) {
          Real slope = wire.count < 0 ? Real{} : load(d_counts + wire.count + j);
          if (kept) slope += load_first(wire.width - j, kept + place(t, 0, wire.width) + j);
          store(learning_[i].at(t).data + j, slope);
        });
    }
  }

  static int own_size(const Block& block) { return (block.ports.size() + block.is_trained.size()) * padded(block.width); }

  Frames d_port(int port, int pass) const {
    const Frames& all = d_ports_[port];
    return {all.data + pass * all.stride, all.rows * all.stride, 1, all.mask};
  }

  // Pass 0 starts from the learning signal, and pass 1 + s from state s. Unless `through_time`, each step stands alone.
  void pass_back(const Block& block, Matrix state, int passes, bool through_time) {
    const ptrdiff_t stride = padded(block.width);
    for (int pass = 0; pass < passes; ++pass) std::fill_n(d_own_[pass], own_size(block), 0.f);
    for (int t = steps_.end - 1; t >= 0; --t) {
      for (int pass = 0; pass < passes && (t == steps_.end - 1 || !through_time); ++pass)
        for (int s = 0; s < block.states; ++s) std::fill_n(d_first_state_[pass] + s * stride, stride, pass == 1 + s);
      for (int i = 0; i < block.outputs; ++i) d_outputs_[i] = learning_[block.first_output + i].at(t).data;
      for (size_t i = 0; i < block.ports.size(); ++i) d_ports_now_[i] = d_ports_[i].at(t);
      point_at_ports(block, t);
      const PassesCall call{block.width,
                            passes,
                            program_.parameters + block.constants,
                            ports_.data(),
                            state_before(block, t, state).data,
                            d_outputs_.data(),
                            d_first_state_,
                            d_ports_now_.data(),
                            d_own_,
                            block.is_trained.data()};
      block.kernel.passes(&call);
    }
  }

  // Calls body(the port's place in the block, term).
  template <class Body>
  static void for_terms(const Block& block, Body body) {
    for (size_t i = 0; i < block.ports.size(); ++i)
      for (const auto& term : block.ports[i].terms) body(i, *term);
  }

  void send_learning_signal_back(const Block& block, Matrix state) {
    bool is_passed = false;
    for_terms(block, [&](int port, const Term& term) {
      if (term.source <= Program::INPUT || term.delay) return;
      if (!std::exchange(is_passed, true)) pass_back(block, state, 1, false);
      term.pull_back(learning_[term.source], d_port(port, 0), steps_);
    });
  }

  // Row 0 of `sums` is the gradient, and row 1 + s has the traces of state s. `factor(pass, state)` is a slope of the
  // neurons that these parameters belong to. STATES is 0 where their number is known only now.
  template <int STATES, class Value, class Factor>
  static ST_INLINE void compose(Matrix sums, int states, int rows, Value* spare, Factor factor) {
    typedef Value Loose __attribute__((aligned(4)));
    Value held[STATES + 1];
    Value* const earlier = STATES ? held : spare;
    const int count = STATES ? STATES : states;
    ST_UNROLL for (int s = 0; s < count; ++s) earlier[s] = *reinterpret_cast<Loose*>(sums[1 + s]);
    ST_UNROLL for (int row = 0; row <= count; ++row) {
      if (row == rows) break;
      Value sum = row ? Value{} : *reinterpret_cast<Loose*>(sums[0]);
      ST_UNROLL for (int s = 0; s < count; ++s) sum = multiply_add(factor(row, s), earlier[s], sum);
      *reinterpret_cast<Loose*>(sums[row]) = sum;
    }
  }

  template <int STATES>
  void carry_traces(const Block& block, Matrix sums, int passes) const {
    const ptrdiff_t stride = padded(block.width);
    const ConstMatrix slopes = d_first_state_;
    const auto by_column = [&](ptrdiff_t offset, int rows) {
      for (int row = 0; row < rows; ++row)
        for (int j = 0; j < block.width; j += LANES)
          compose<STATES>(sums.from(0, offset + row * stride + j), block.states, passes, earlier_,
                          [=](int pass, int s) { return load(slopes[pass] + s * stride + j); });
    };
    by_column(block.biases, block.ports.size() + block.is_trained.size());
    for_terms(block, [&](int, const Term& term) {
      if (!term.is_trained) return;
      const Term::Targets targets = term.targets();
      if (!targets.listed) return by_column(term.offset, targets.count);
      for (int i = 0; i < targets.count; ++i)
        compose<STATES>(sums.from(0, term.offset + i), block.states, passes, reinterpret_cast<float*>(earlier_),
                        [=, j = targets.listed[i]](int pass, int s) { return slopes[pass][s * stride + j]; });
    });
  }

  void learn(const Block& block, Matrix state, Matrix sums) {
    send_learning_signal_back(block, state);
    const bool is_last = first_step_ + steps_.end == group_->lengths[0];
    const int passes = is_last ? 1 : 1 + block.states;
    pass_back(block, state, passes, true);
    if (first_step_ > 0 && block.states > 4) carry_traces<0>(block, sums, passes);
    else if (first_step_ > 0 && block.states)
      with_vectors<4>(block.states, [&](auto states, int) { carry_traces<states()>(block, sums, passes); }, 0);
    for (int i = 0; i < passes; ++i) {
      for_vectors(own_size(block), [&](int j) { add_to(sums[i] + block.biases + j, load(d_own_[i] + j)); });
      for_terms(block, [&](int port, const Term& term) {
        if (term.is_trained)
          term.add_gradient({sums[i] + term.offset, term.weights.stride}, source_of(term), d_port(port, i), steps_);
      });
    }
  }

 public:
  static int most_states(const Program& program) {
    int most = 0;
    for (const Stage& stage : program.stages)
      for (const Block& block : stage) most = std::max(most, block.states);
    return most;
  }

  EligibilityTile(const Program& program, const Batch& batch, Scratch& scratch)
      : Tile(program, batch, 1, scratch, true), d_outputs_(program.wires.size()) {
    const int states = most_states(program), passes = 1 + states;
    int stride = 0, own = 0;
    for (const Stage& stage : program.stages)
      for (const Block& block : stage) {
        stride = std::max(stride, padded(block.width));
        own = std::max(own, own_size(block));
        d_ports_now_.resize(std::max(d_ports_now_.size(), block.ports.size()));
      }
    for (const Wire& wire : program.wires) learning_.push_back(frames(scratch, program.tile, 1, padded(wire.width)));
    while (d_ports_.size() < d_ports_now_.size()) d_ports_.push_back(frames(scratch, program.tile, passes, stride));
    d_first_state_ = {scratch.take(size_t(passes) * states * stride), ptrdiff_t(states) * stride};
    d_own_ = {scratch.take(size_t(passes) * own), own};
    earlier_ = scratch.take<Real>(passes);
  }

  // Moves `state` and `sums` to the tile's end. `d_counts` is the trial's row of the last state's gradient.
  void advance(Matrix state, const float* d_counts, Matrix sums) {
    for (Sums& port : sums_) port = {port.own, port.own, false, 0};
    for (Signal& signal : signals_) signal.restore(nullptr);
    run(state);
    start_learning_signals(d_counts);
    for (auto stage = program_.stages.rbegin(); stage != program_.stages.rend(); ++stage)
      for (auto block = stage->rbegin(); block != stage->rend(); ++block) {
        learn(*block, state, sums);
        const float* last = state_before(*block, steps_.end, state).data;
        std::copy_n(last, block->states * padded(block->width), state.data + block->state);
      }
    for (size_t i = 0; i < signals_.size(); ++i) write_line(program_.wires[i], signals_[i], state);
  }
};
