// A few steps of one group of trials through the whole program, in buffers small enough to stay in the cache.
// The backward pass replays a tile from its saved first state, so no (steps, trials, neurons) array need exist.
#include "program.h"
#include "tape.h"

// Keeping a register of a port's sum costs about as much as fetching this many of weights.
constexpr int TAPE_COST = 14;

// The batch's inputs: (steps, trials, channels) of uint8 or float, or an int32 spike list (trials, capacity).
struct Inputs {
  const uint8_t* counts;
  const float* values;
  const int32_t* spikes;
  ptrdiff_t capacity;
  bool are_still;  // Whether they have one step, which is held for all. Their gradient then has one too.
};

struct Spike {
  int32_t step, neuron;
  float value;
};

struct Batch {
  int start, trials;
  const uint32_t* keys;
  Inputs inputs;
  std::vector<float*> kept;  // Each (steps, trials, width): the results, or their gradients, which may be null.
  float* d_inputs;           // Null where they need no gradient.
  std::vector<Spike>* spikes;  // For each signal and trial. Null unless counted signals are listed too.
};

class Tile {
 protected:
  struct Sums {
    Frames own, current;
    bool is_known;            // From the tape.
    int64_t cost = INT64_MAX;  // Of its terms, over the last tile.
  };
  const Program& program_;
  const Batch& batch_;
  std::vector<Signal> signals_;
  std::vector<Sums> sums_;      // For each port.
  std::vector<Frames> states_;  // For each block, its state before each step; only where the tile is replayed.
  std::vector<float*> ports_, outputs_;
  std::vector<int> alive_;
  uint32_t keys_[GROUP];
  const Group* group_;
  int first_step_;
  Steps steps_;

  static Frames frames(Scratch& scratch, int count, int rows, ptrdiff_t stride) {
    return {scratch.take(size_t(count) * rows * stride), stride, rows, count > 1 ? -1 : 0};
  }

  // Where a trial's step lies in a (steps, trials, width) array.
  ptrdiff_t place(int t, int row, int width) const {
    return (ptrdiff_t(first_step_ + t) * batch_.trials + group_->trials[row]) * width;
  }

  ptrdiff_t input_place(int t, int row, int channels) const {
    return place(batch_.inputs.are_still ? -first_step_ : t, row, channels);
  }

  const Signal& source_of(const Term& term) const { return signals_[std::max(term.source, 0)]; }

  Matrix state_before(const Block& block, int t, Matrix state) const {
    return t && !states_.empty() ? states_[block.index].at(t) : state.from(0, block.state);
  }

  void point_at_ports(const Block& block, int t) {
    for (size_t i = 0; i < block.ports.size(); ++i) ports_[i] = sums_[block.ports[i].index].current.at(t).data;
  }

  void write_line(const Wire& wire, const Signal& signal, Matrix state) const {
    for (int ago = 0; ago < wire.depth; ++ago)
      for (int row = 0; row < group_->size; ++row)
        signal.at(steps_.end - 1 - ago).copy_row(row, state[row] + wire.line + ago * padded(wire.width));
  }

  bool is_needed(const Block& block) const { return block.is_replayed || states_.empty(); }

  // Runs every stage. `state` is advanced in place, unless the tile is being replayed.
  void run(Matrix state) {
    steps_.state = state;
    for (size_t i = 0; i < signals_.size(); ++i)
      if (!signals_[i].is_restored()) read_line(program_.wires[i], signals_[i], state);
    if (!signals_[Program::INPUT].is_restored()) read_inputs();
    fetch_results();
    for (const Stage& stage : program_.stages) {
      for (const Block& block : stage)
        if (is_needed(block)) add_terms(block, steps_, true);
      for (int t = 0; t < steps_.end; ++t) {
        for (const Block& block : stage)
          if (is_needed(block)) step(block, t, state);
        for (const Block& block : stage)
          for (const Term* term : block.stateful) term->advance(steps_.only(t));
      }
    }
  }

  Tile(const Program& program, const Batch& batch, int rows, Scratch& scratch, bool is_replayed)
      : program_(program), batch_(batch), ports_(program.ports), outputs_(program.wires.size()), alive_(program.tile) {
    for (const Wire& wire : program.wires)
      signals_.emplace_back(scratch, wire.width, wire.depth, program.tile, rows, wire.is_listed);
    for (const Stage& stage : program.stages)
      for (const Block& block : stage) {
        const int stride = padded(block.width);
        for (const Port& port : block.ports)
          sums_.push_back({frames(scratch, is_replayed || port.is_hoisted ? program.tile : 1, rows, stride)});
        if (is_replayed) states_.push_back(frames(scratch, program.tile + 1, rows, block.states * stride));
      }
    steps_ = {0, 0, alive_.data(), 0, keys_, scratch.take(program.scratch_size), 0, {}, signals_.data()};
  }

 public:
  void move_to(const Group& group, int tile) {
    group_ = &group;
    first_step_ = tile * program_.tile;
    steps_.origin = batch_.start + first_step_;
    steps_.count = steps_.end = std::min(program_.tile, group.lengths[0] - first_step_);
    for (int row = 0; row < group.size; ++row) keys_[row] = batch_.keys[group.trials[row]];
    for (int t = 0, alive = group.size; t < steps_.end; ++t) {
      while (group.lengths[alive - 1] <= first_step_ + t) --alive;
      alive_[t] = alive;
    }
  }

 private:
  void read_line(const Wire& wire, Signal& signal, ConstMatrix state) const {
    for (int ago = wire.depth - 1; ago >= 0; --ago) {
      for (int row = 0; row < alive_[0]; ++row)
        copy(signal.next()[row], state[row] + wire.line + ago * padded(wire.width), wire.width);
      signal.push(alive_[0]);
    }
  }

  // A trial's results, or their gradients, lie far apart from step to step, where the processor does not look ahead.
  void fetch_results() const {
    for (const Wire& wire : program_.wires)
      for (int t = 0; wire.kept >= 0 && batch_.kept[wire.kept] && t < steps_.end; ++t)
        for (int row = 0; row < alive_[t]; ++row)
          for (int i = 0; i < std::min(wire.width, 32); i += 16)
            __builtin_prefetch(batch_.kept[wire.kept] + place(t, row, wire.width) + i, 0, 2);
  }

  template <class T>
  void read_dense_inputs(const T* inputs, Signal& signal, int channels) const {
    for (int t = 0; t < steps_.end; ++t) {
      if (t > 0 && batch_.inputs.are_still) {
        signal.repeat(alive_[t]);
        continue;
      }
      for (int row = 0; row < alive_[t]; ++row) {
        const T* from = inputs + input_place(t, row, channels);
        float* to = signal.next()[row];
        int c = 0;
        for (; c + LANES <= channels; c += LANES) store(to + c, load(from + c));
        for (; c < channels; ++c) to[c] = from[c];
      }
      signal.push(alive_[t]);
    }
  }

  void read_inputs() {
    const Inputs& inputs = batch_.inputs;
    Signal& signal = signals_[Program::INPUT];
    const int channels = program_.wires[Program::INPUT].width;
    if (inputs.counts) return read_dense_inputs(inputs.counts, signal, channels);
    if (inputs.values || !channels) return read_dense_inputs(inputs.values, signal, channels);
    const int64_t base = int64_t(steps_.origin) * channels;
    const int32_t *next[GROUP], *ends[GROUP];
    for (int row = 0; row < alive_[0]; ++row) {
      ends[row] = inputs.spikes + (group_->trials[row] + 1) * inputs.capacity;
      next[row] = std::lower_bound(ends[row] - inputs.capacity, ends[row], base);
    }
    for (int t = 0; t < steps_.end; ++t) signal.push_spikes(alive_[t], next, ends, base + int64_t(t) * channels);
  }

  // Adds the terms that are hoisted, or those that are not. The very first starts from the bias.
  void add_terms(const Block& block, const Steps& steps, bool hoisted) {
    for (size_t i = 0; i < block.ports.size(); ++i) {
      const Port& port = block.ports[i];
      Sums& sums = sums_[port.index];
      const bool holds_bias = port.terms.empty() && steps.first > 0 && !sums.current.mask;  // From the step before.
      if (sums.is_known || holds_bias) continue;
      const float* bias = program_.parameters + block.biases + i * padded(block.width);
      bool is_first = port.is_hoisted == hoisted;
      for (const auto& term : port.terms) {
        if (term->is_hoisted != hoisted) continue;
        sums.cost += std::exchange(is_first, false) ? term->add_to_bias(sums.current, bias, source_of(*term), steps)
                                                    : term->add(sums.current, source_of(*term), steps);
      }
      if (is_first) fill(sums.current, bias, block.width, steps);
    }
  }

  void step(const Block& block, int t, Matrix state) {
    add_terms(block, steps_.only(t), false);
    point_at_ports(block, t);
    Signal* sent = signals_.data() + block.first_output;
    const bool sends = std::any_of(sent, sent + block.outputs, [](const Signal& one) { return !one.is_restored(); });
    for (int i = 0; i < block.outputs; ++i) outputs_[i] = sent[i].next().data;
    const ForwardCall call{block.width,   alive_[t], program_.parameters + block.constants,
                           ports_.data(), state_before(block, t, state), state_before(block, t + 1, state),
                           sends ? outputs_.data() : nullptr, block.neurons_differ};
    block.kernel.forward(&call);
    for (int i = 0; i < block.outputs; ++i)
      if (!sent[i].is_restored()) sent[i].push(alive_[t]);
  }
};
