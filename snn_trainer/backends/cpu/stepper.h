// A program that is advanced in its caller's arrays. XLA's dispatch would take longer than one step, and its results
// cannot be lists of spikes.
#include "passes.h"

// As in stepper.py.
struct StepperArrays {
  const float* parameters;
  const int32_t* tables;
  const uint32_t* keys;
  float* state;
  const float* inputs;
  float* const* kept;
  int trials, state_size, lists_spikes;
};

class Stepper {
  Program program_;
  const Shares shares_;
  Batch batch_;
  const Matrix state_;
  std::vector<std::vector<Spike>> spikes_;
  std::vector<Scratch> scratch_;
  std::vector<ForwardTile> tiles_;  // For each worker.

 public:
  Stepper(Numbers layout, const StepperArrays& arrays)
      : program_(layout, arrays.parameters, arrays.tables),
        shares_(std::vector<int>(arrays.trials, program_.steps), program_.threads, program_.group, program_.tile),
        batch_{0, arrays.trials, arrays.keys, {nullptr, arrays.inputs}}, state_{arrays.state, arrays.state_size},
        spikes_(arrays.lists_spikes ? program_.wires.size() * arrays.trials : 0), scratch_(shares_.workers) {
    const auto is_kept = [](const Wire& wire) { return wire.kept >= 0; };
    batch_.kept.assign(arrays.kept, arrays.kept + std::count_if(program_.wires.begin(), program_.wires.end(), is_kept));
    batch_.spikes = arrays.lists_spikes ? spikes_.data() : nullptr;
    tiles_.reserve(scratch_.size());  // A tile points into itself, so it must not move.
    for (Scratch& own : scratch_) tiles_.emplace_back(program_, batch_, shares_.group_size, own);
  }

  void take_up_parameters() { program_.take_up_parameters(); }

  void advance(int time, int steps) {
    batch_.start = time;
    for (std::vector<Spike>& spikes : spikes_) spikes.clear();
    in_parallel(shares_.workers, [&](int worker) {
      for (size_t i = worker; i < shares_.groups.size(); i += shares_.workers) {
        Group group = shares_.groups[i];  // With equal lengths, a group's trials are neighbours.
        std::fill_n(group.lengths, group.size, steps);
        for (int tile = 0; tile * program_.tile < steps; ++tile) {
          tiles_[worker].move_to(group, tile);
          tiles_[worker].advance(state_.from(group.trials[0]), Bookmark{});
        }
      }
    });
  }

  // Those of the last `advance`.
  const std::vector<Spike>& spikes(int signal, int trial) const { return spikes_[signal * batch_.trials + trial]; }
};
