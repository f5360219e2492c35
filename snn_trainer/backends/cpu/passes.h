// A tile forward, and a tile backward. Their matrices have a row for each trial of the group.
#include "tile.h"

class ForwardTile : public Tile {
  void choose_what_to_tape(Bookmark mark) {
    for (const Stage& stage : program_.stages)
      for (const Block& block : stage)
        for (const Port& port : block.ports)
          if (!block.is_replayed) sums_[port.index].cost = 0;
    for (size_t port = 0; port < sums_.size(); ++port) {
      Sums& sums = sums_[port];
      const size_t size = size_t(steps_.end) * sums.own.rows * sums.own.stride;
      const bool is_costly = sums.cost > TAPE_COST * last_rows_ * sums.own.stride / LANES;
      float* room = is_costly ? mark.make_room(port, size) : nullptr;
      sums.current = room ? Frames{room, sums.own.stride, sums.own.rows, -1} : sums.own;
      sums.is_known = false;
      sums.cost = 0;
    }
    last_rows_ = std::accumulate(alive_.begin(), alive_.begin() + steps_.end, int64_t(0));
  }

  void write(const Wire& wire, const Signal& signal, Matrix state) const {
    for (int t = 0; t < steps_.end; ++t) {
      if (wire.count >= 0) signal.at(t).add_to_rows(state.from(0, wire.count), alive_[t]);
      for (int row = 0; wire.count >= 0 && batch_.spikes && row < alive_[t]; ++row) {
        auto& spikes = batch_.spikes[(&wire - program_.wires.data()) * batch_.trials + group_->trials[row]];
        signal.at(t).for_each(row, [&](int i, float x) { spikes.push_back({steps_.origin + t, i, x}); });
      }
      for (int row = 0; wire.kept >= 0 && row < alive_[t]; ++row)
        signal.at(t).copy_row(row, batch_.kept[wire.kept] + place(t, row, wire.width));
    }
    write_line(wire, signal, state);
  }

  int64_t last_rows_ = 0;  // Of the tile whose costs are known.

 public:
  ForwardTile(const Program& program, const Batch& batch, int rows, Scratch& scratch)
      : Tile(program, batch, rows, scratch, false) {}

  void advance(Matrix state, Bookmark mark) {
    choose_what_to_tape(mark);
    for (Signal& signal : signals_) signal.restore(nullptr);
    run(state);
    for (size_t i = 0; i < signals_.size(); ++i) {
      write(program_.wires[i], signals_[i], state);
      if (i == Program::INPUT && batch_.inputs.spikes) continue;  // A spike list is quicker to read again.
      if (const size_t bytes = signals_[i].saved_size())
        if (float* room = mark.make_room(sums_.size() + i, bytes / sizeof(float))) signals_[i].save(room);
    }
  }
};

class BackwardTile : public Tile {
  std::vector<Frames> d_signals_;  // Rings, which are all zeros between tiles. Null for inputs that need no gradient.
  std::vector<const float*> d_counts_;  // For each signal. Null where the loss does not depend on its count.

  static bool is_zero(const float* values, ptrdiff_t size) {
    for (ptrdiff_t i = 0; i < size; i += LANES)
      if (nonzero(load_first(int(std::min<ptrdiff_t>(size - i, LANES)), values + i))) return false;
    return true;
  }

  void find_count_gradients(ConstMatrix d_state) {
    for (size_t i = 0; i < d_counts_.size(); ++i) {
      const Wire& wire = program_.wires[i];
      d_counts_[i] = nullptr;
      for (int row = 0; wire.count >= 0 && row < group_->size; ++row)
        if (!is_zero(d_state[row] + wire.count, wire.width)) d_counts_[i] = d_state.data + wire.count;
    }
  }

  // Swaps a delay line's gradient with the frames before step `end`.
  void swap_lines(Matrix d_state, int end) const {
    for (size_t i = 0; i < d_signals_.size(); ++i) {
      const Wire& wire = program_.wires[i];
      for (int ago = 0; d_signals_[i].data && ago < wire.depth; ++ago)
        for (int row = 0; row < group_->size; ++row) {
          float* line = d_state[row] + wire.line + ago * padded(wire.width);
          float* frame = d_signals_[i].at(end - 1 - ago)[row];
          for (int j = 0; j < wire.width; j += LANES) {
            const Real held = load(line + j);
            store_first(wire.width - j, line + j, load(frame + j));
            store_first(wire.width - j, frame + j, held);
          }
        }
    }
  }

  __attribute__((noinline)) void add_result_gradient(int signal, int t) const {
    const Wire& wire = program_.wires[signal];
    if (wire.kept < 0 || !batch_.kept[wire.kept]) return;
    for (int row = 0; row < alive_[t]; ++row) {
      const float* from = batch_.kept[wire.kept] + place(t, row, wire.width);
      float* to = d_signals_[signal].at(t)[row];
      for (int i = 0, end = wire.width; i < end; i += LANES) add_to(to + i, load_first(end - i, from + i));
    }
  }

  void pull_back(const Block& block, const Steps& steps, bool hoisted) const {
    for (const Port& port : block.ports)
      for (const auto& term : port.terms)
        if (term->is_hoisted == hoisted && term->source >= 0 && d_signals_[term->source].data)
          term->pull_back(d_signals_[term->source], sums_[port.index].current, steps);
  }

  void step_back(const Block& block, int t, Matrix state, Matrix d_state, float* d_parameters) {
    for (int i = 0; i < block.outputs; ++i) {
      add_result_gradient(block.first_output + i, t);
      outputs_[i] = d_signals_[block.first_output + i].at(t).data;
    }
    point_at_ports(block, t);
    const BackwardCall call{block.width,
                            alive_[t],
                            program_.parameters + block.constants,
                            ports_.data(),
                            state_before(block, t, state),
                            d_state.from(0, block.state),
                            outputs_.data(),
                            d_counts_.data() + block.first_output,
                            d_parameters + block.biases,
                            d_parameters + block.constants,
                            block.is_trained.data()};
    block.kernel.backward(&call);
    pull_back(block, steps_.only(t), false);
  }

  void add_gradients(const Block& block, float* d_parameters) const {
    for (const Port& port : block.ports)
      for (const auto& term : port.terms)
        if (term->is_trained)
          term->add_gradient({d_parameters + term->offset, term->weights.stride}, source_of(*term),
                             sums_[port.index].current, steps_);
  }

  void write_input_gradient(ConstMatrix d_state) const {
    const Wire& wire = program_.wires[Program::INPUT];
    const Frames d_frames = d_signals_[Program::INPUT];
    for (int t = steps_.end - 1; t >= 0; --t) {
      add_result_gradient(Program::INPUT, t);
      for (int row = 0; row < alive_[t]; ++row) {
        float *d = d_frames.at(t)[row], *to = batch_.d_inputs + input_place(t, row, wire.width);
        for (int i = 0; wire.count >= 0 && i < wire.width; ++i) d[i] += d_state[row][wire.count + i];
        if (t > 0 && !d_frames.mask) continue;  // The steps share one frame, which holds their sum.
        if (batch_.inputs.are_still)
          for (int i = 0, end = wire.width; i < end; i += LANES) add_to(d + i, load_first(end - i, to + i));
        copy(to, d, wire.width);
        std::fill_n(d, vectors_in(wire.width) * LANES, 0.f);
      }
    }
  }

 public:
  BackwardTile(const Program& program, const Batch& batch, int rows, Scratch& scratch)
      : Tile(program, batch, rows, scratch, true), d_counts_(program.wires.size()) {
    for (const Wire& wire : program.wires) {
      const bool is_summed = d_signals_.empty() && batch.inputs.are_still && wire.depth == 0;
      const int needed = wire.depth + (wire.is_local || is_summed ? 1 : program.tile);
      int count = 1;
      while (count < needed) count *= 2;
      const bool is_wanted = !d_signals_.empty() || batch.d_inputs;
      float* memory = is_wanted ? scratch.zeros(size_t(count) * rows * padded(wire.width)) : nullptr;
      d_signals_.push_back({memory, padded(wire.width), rows, count - 1});
    }
  }

  // Whether these steps cannot reach the loss, as after the end of every trial's window.
  bool is_idle(ConstMatrix d_state) const {
    if (!is_zero(d_state.data, group_->size * d_state.stride)) return false;
    for (const Wire& wire : program_.wires)
      for (int t = steps_.end - 1; wire.kept >= 0 && batch_.kept[wire.kept] && t >= 0; --t)
        for (int row = 0; row < alive_[t]; ++row)
          if (!is_zero(batch_.kept[wire.kept] + place(t, row, wire.width), wire.width)) return false;
    return true;
  }

  // In place of `retreat`, for an idle tile.
  void skip() const {
    const int channels = program_.wires[Program::INPUT].width;
    for (int t = 0; batch_.d_inputs && !batch_.inputs.are_still && t < steps_.end; ++t)
      for (int row = 0; row < alive_[t]; ++row) std::fill_n(batch_.d_inputs + place(t, row, channels), channels, 0.f);
  }

  // `state` is the tile's first. Turns `d_state` from the last state's gradient into that one's.
  void retreat(Matrix state, Matrix d_state, float* d_parameters, Bookmark mark) {
    for (size_t port = 0; port < sums_.size(); ++port) {
      Sums& sums = sums_[port];
      float* taped = mark.find(port);
      sums.current = taped ? Frames{taped, sums.own.stride, sums.own.rows, -1} : sums.own;
      sums.is_known = taped;
      sums.cost = 0;
    }
    for (size_t i = 0; i < signals_.size(); ++i) signals_[i].restore(mark.find(sums_.size() + i));
    run(state);
    find_count_gradients(d_state);
    swap_lines(d_state, steps_.end);
    for (auto stage = program_.stages.rbegin(); stage != program_.stages.rend(); ++stage) {
      for (int t = steps_.end - 1; t >= 0; --t)
        for (auto block = stage->rbegin(); block != stage->rend(); ++block)
          step_back(*block, t, state, d_state, d_parameters);
      for (const Block& block : *stage) {
        pull_back(block, steps_, true);
        add_gradients(block, d_parameters);
      }
    }
    if (batch_.d_inputs) write_input_gradient(d_state);
    swap_lines(d_state, 0);
  }
};
