// A program that is advanced a step at a time, in its caller's arrays. XLA's dispatch would take longer than the step.
#include "passes.h"

class Stepper {
  const Program program_;
  const Shares shares_;
  Batch batch_;
  const Matrix state_;
  Scratch scratch_;
  ForwardTile tile_;

 public:
  Stepper(Numbers layout, const float* parameters, int trials, uint32_t* keys, Matrix state, const float* inputs,
          float* const* kept)
      : program_(layout, parameters), shares_(std::vector<int>(trials, 1), 1, program_.group, 1),
        batch_{0, trials, keys, {nullptr, inputs}}, state_(state),
        tile_(program_, batch_, shares_.group_size, scratch_) {
    const auto is_kept = [](const Wire& wire) { return wire.kept >= 0; };
    batch_.kept.assign(kept, kept + std::count_if(program_.wires.begin(), program_.wires.end(), is_kept));
  }

  void advance(int time) {
    batch_.start = time;
    [[maybe_unused]] FlushDenormals flush;
    for (const Group& group : shares_.groups) {  // With equal lengths, a group's trials are neighbours.
      tile_.move_to(group, 0);
      tile_.advance(state_.from(group.trials[0]), Bookmark{});
    }
  }
};
