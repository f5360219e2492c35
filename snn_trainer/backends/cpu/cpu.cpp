// The entry points of the native CPU back end: three for XLA, and those that runner.py and stepper.py call.
// layout.py describes their arguments.
#include <xla/ffi/api/ffi.h>
#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>
#include "system.h"
#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace {
#include "eligibility.h"
#include "slabs.h"
#include "stepper.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Keys = ffi::Buffer<ffi::U32>;
using Layout = ffi::Span<const int32_t>;

Matrix rows_in(const Floats& buffer) { return {buffer.typed_data(), buffer.dimensions().back()}; }

float* unless_empty(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

Batch batch_of(const Integers& start, const Keys& keys, const ffi::AnyBuffer& inputs) {
  Batch batch{*start.typed_data(), int(keys.element_count()), keys.typed_data()};
  if (inputs.element_type() == ffi::U8) batch.inputs.counts = inputs.typed_data<uint8_t>();
  else if (inputs.element_type() == ffi::F32) batch.inputs.values = inputs.typed_data<float>();
  else batch.inputs.spikes = inputs.typed_data<int32_t>();
  batch.inputs.capacity = inputs.dimensions().back();
  batch.inputs.are_still = !batch.inputs.spikes && inputs.dimensions().front() == 1;
  return batch;
}

Shares shares_of(const Program& program, const Batch& batch, const Integers& lengths, int group) {
  std::vector<int> steps(lengths.element_count());
  for (size_t i = 0; i < steps.size(); ++i)
    steps[i] = std::clamp(lengths.typed_data()[i] - batch.start, 0, program.steps);
  return Shares(steps, program.threads, group, program.tile, program.slabs);
}

std::vector<Matrix> for_each_share(const Shares& shares, Scratch& scratch, int rows, ptrdiff_t width) {
  std::vector<Matrix> matrices(shares.pieces.size());
  for (Matrix& matrix : matrices) matrix = {scratch.take(rows * width), width};
  return matrices;
}

// Where `all` has fewer rows than there are trials, as the rest does, those repeat.
void gather(Matrix own, const Floats& all, const Group& group) {
  const ConstMatrix rows = rows_in(all);
  for (int row = 0; row < group.size; ++row)
    std::copy_n(rows[group.trials[row] % all.dimensions().front()], rows.stride, own[row]);
}

void scatter(Matrix all, ConstMatrix own, const Group& group) {
  for (int row = 0; row < group.size; ++row) std::copy_n(own[row], all.stride, all[group.trials[row]]);
}

// The same, with zeros for the counts, and for all of it where `all` is empty.
void begin(Matrix own, const Floats& all, const Group& group) {
  const ptrdiff_t given = all.element_count() ? rows_in(all).stride : 0;
  if (given) gather(own, all, group);
  for (int row = 0; row < group.size; ++row) std::fill(own[row] + given, own[row + 1], 0.f);
}

// Each tile but the first has one, (trials, state without the counts).
Matrix checkpoint(const Floats& checkpoints, int tile, const Batch& batch) {
  return rows_in(checkpoints).from(ptrdiff_t(tile - 1) * batch.trials);
}

// The results come as each signal that is kept, and then each count. Calls body(wire, the count's index).
template <class Body>
void for_counts(const Program& program, const Batch& batch, Body body) {
  size_t index = batch.kept.size();
  for (const Wire& wire : program.wires)
    if (wire.count >= 0) body(wire, index++);
}

size_t kept_signals(const Program& program) {
  return std::count_if(program.wires.begin(), program.wires.end(), [](const Wire& wire) { return wire.kept >= 0; });
}

// XLA does not clear the buffers that it hands over.
void clear_steps(int first, int end, int trial, Matrix all, const Batch& batch) {
  for (ptrdiff_t t = first; t < end; ++t) std::fill_n(all[t * batch.trials + trial], all.stride, 0.f);
}

// `ticket` is empty where no backward pass follows, and `last_state` where it is not wanted.
void run_forward(Layout layout, Integers start, Integers lengths, Keys keys, Integers tables, ffi::AnyBuffer inputs,
                 Floats parameters, Floats first_state, ffi::Result<Integers> ticket, ffi::Result<Floats> checkpoints,
                 ffi::Result<Floats> last_state, ffi::RemainingRets results) {
  const Program program(Numbers(layout.begin()), parameters.typed_data(), tables.typed_data());
  Batch batch = batch_of(start, keys, inputs);
  std::vector<Floats> buffers;
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(*results.get<Floats>(i).value());
  for (size_t i = 0; i < kept_signals(program); ++i) batch.kept.push_back(buffers[i].typed_data());
  const Shares shares = shares_of(program, batch, lengths, program.group);
  const bool is_for_backward = ticket->element_count();
  Tape tape(program.ports + program.wires.size());
  if (is_for_backward) tape.record(shares);

  Scratch shared;
  const ptrdiff_t carried = rows_in(first_state).stride;
  const std::vector<Matrix> states = for_each_share(shares, shared, GROUP, program.state_size(carried));
  std::vector<Scratch> scratch(shares.workers);
  WorkQueue queue(shares);
  in_parallel(shares.workers, [&](int worker) {
    for (const Floats& buffer : buffers) map_pages(buffer.typed_data(), buffer.size_bytes(), worker, shares.workers);
    SlabProgram slab(program, Numbers(layout.begin()), parameters.element_count(), scratch[worker]);
    ForwardTile tile(slab.program(), batch, shares.group_size, scratch[worker]);
    for (WorkQueue::Turn turn; queue.advance(turn);) {
      const Piece piece = shares.pieces[turn.share][turn.piece];
      const Group& group = *piece.group;
      const Matrix state = states[turn.share];
      if (piece.done == 0) begin(state, first_state, group);
      if (piece.done < group.tiles) {
        if (is_for_backward && piece.done > 0) scatter(checkpoint(*checkpoints, piece.done, batch), state, group);
        slab.move_to(group);
        tile.move_to(group, piece.done);
        tile.advance(state, tape.at(turn.share, turn.piece));
      }
      if (!piece.is_last()) continue;
      if (last_state->element_count()) scatter(rows_in(*last_state), state, group);
      for_counts(program, batch,
                 [&](const Wire& wire, size_t i) { scatter(rows_in(buffers[i]), state.from(0, wire.count), group); });
      for (const Wire& wire : program.wires)
        for (int row = 0; wire.kept >= 0 && row < group.size; ++row)
          clear_steps(group.lengths[row], program.steps, group.trials[row], {batch.kept[wire.kept], wire.width}, batch);
    }
  });
  if (is_for_backward) *ticket->typed_data() = tape.put_back();
}

void add_up(float* total, const std::vector<Matrix>& parts, int workers) {
  // Starting threads costs more than a few short sums.
  const int adders = workers > 4 || parts.size() * parts[0].stride > 1 << 20 ? workers : 1;
  in_parallel(adders, [&](int adder) {
    const size_t vectors = parts[0].stride / LANES;
    for (size_t i = vectors * adder / adders; i < vectors * (adder + 1) / adders; ++i) {
      Real sum{};
      for (const Matrix& part : parts) sum += load(part.data + i * LANES);
      store(total + i * LANES, sum);
    }
  });
}

// The results' gradients, of which each that is zero is empty. Those of the kept signals go into the batch.
std::vector<Floats> take_gradients(ffi::RemainingArgs d_results, const Program& program, Batch& batch) {
  std::vector<Floats> buffers;
  for (size_t i = 0; i < d_results.size(); ++i) buffers.push_back(d_results.get<Floats>(i).value());
  for (size_t i = 0; i < kept_signals(program); ++i) batch.kept.push_back(unless_empty(buffers[i]));
  return buffers;
}

void gather_counts(Matrix own, const std::vector<Floats>& all, const Program& program, const Batch& batch,
                   const Group& group) {
  for_counts(program, batch, [&](const Wire& wire, size_t i) {
    if (all[i].element_count()) gather(own.from(0, wire.count), all[i], group);
  });
}

// `d_inputs` and `d_first_state` are empty where they are not wanted, and `d_last_state` where it is zero.
void run_backward(Layout layout, Integers start, Integers lengths, Keys keys, Integers tables, ffi::AnyBuffer inputs,
                  Floats parameters, Floats first_state, Integers ticket, Floats checkpoints, Floats d_last_state,
                  ffi::RemainingArgs d_results, ffi::Result<Floats> d_parameters, ffi::Result<Floats> d_inputs,
                  ffi::Result<Floats> d_first_state) {
  const Program program(Numbers(layout.begin()), parameters.typed_data(), tables.typed_data());
  Batch batch = batch_of(start, keys, inputs);
  const std::vector<Floats> given = take_gradients(d_results, program, batch);
  batch.d_inputs = unless_empty(*d_inputs);
  const Shares shares = shares_of(program, batch, lengths, program.group);
  Tape tape(program.ports + program.wires.size());
  tape.play(*ticket.typed_data());

  Scratch shared;
  const ptrdiff_t carried = rows_in(first_state).stride;
  const std::vector<Matrix> d_states = for_each_share(shares, shared, GROUP, program.state_size(carried));
  const std::vector<Matrix> gradients = for_each_share(shares, shared, 1, parameters.element_count());
  program.for_terms([&](Term& term) {
    if (term.source != Program::INPUT || batch.d_inputs) term.prepare_pull_back(shared);
  });
  std::vector<Scratch> scratch(shares.workers);
  WorkQueue queue(shares);
  in_parallel(shares.workers, [&](int worker) {
    map_pages(d_inputs->typed_data(), d_inputs->size_bytes(), worker, shares.workers);
    SlabProgram slab(program, Numbers(layout.begin()), parameters.element_count(), scratch[worker]);
    BackwardTile tile(slab.program(), batch, shares.group_size, scratch[worker]);
    const Matrix state{scratch[worker].take(GROUP * carried), carried};
    for (WorkQueue::Turn turn; queue.advance(turn);) {
      const Piece piece = shares.pieces[turn.share][turn.piece];
      const Group& group = *piece.group;
      const Matrix d_state = d_states[turn.share], gradient = gradients[turn.share];
      if (turn.piece == 0) std::fill_n(gradient.data, gradient.stride, 0.f);
      if (piece.done == 0) {
        begin(d_state, d_last_state, group);
        gather_counts(d_state, given, program, batch, group);
        for (int row = 0; row < group.size; ++row) {
          if (group.lengths[row] < program.steps) std::fill_n(d_state[row], carried, 0.f);  // It has no last state.
          const int first_unwritten = batch.inputs.are_still ? 0 : group.lengths[row];
          if (batch.d_inputs)
            clear_steps(first_unwritten, inputs.dimensions().front(), group.trials[row], rows_in(*d_inputs), batch);
        }
      }
      if (const int index = group.tiles - 1 - piece.done; index >= 0) {
        tile.move_to(group, index);
        if (tile.is_idle(d_state)) {
          tile.skip();
        } else {
          if (index == 0) gather(state, first_state, group);
          for (int row = 0; index > 0 && row < group.size; ++row)
            std::copy_n(checkpoint(checkpoints, index, batch)[group.trials[row]], carried, state[row]);
          slab.move_to(group);
          const Bookmark mark = tape.at(turn.share, turn.piece - piece.done + index);
          tile.retreat(state, d_state, gradient.data + slab.offset(), mark);
        }
      }
      if (piece.is_last() && d_first_state->element_count()) scatter(rows_in(*d_first_state), d_state, group);
    }
  });
  add_up(d_parameters->typed_data(), gradients, shares.workers);
}

// e-prop's gradient. The trials are run again from their first state, each alone. The arguments are as above.
void run_traces(Layout layout, Integers start, Integers lengths, Keys keys, Integers tables, ffi::AnyBuffer inputs,
                Floats parameters, Floats first_state, ffi::RemainingArgs d_results, ffi::Result<Floats> d_parameters) {
  const Program program(Numbers(layout.begin()), parameters.typed_data(), tables.typed_data());
  Batch batch = batch_of(start, keys, inputs);
  const std::vector<Floats> given = take_gradients(d_results, program, batch);
  const Shares shares = shares_of(program, batch, lengths, 1);

  Scratch shared;
  const int most_states = EligibilityTile::most_states(program);
  // A trial's state, whose counts hold their own gradient.
  const std::vector<Matrix> states = for_each_share(shares, shared, 1, program.state_size(rows_in(first_state).stride));
  const std::vector<Matrix> sums = for_each_share(shares, shared, 1 + most_states, parameters.element_count());
  program.for_terms([&](Term& term) {
    if (term.source != Program::INPUT && term.delay == 0) term.prepare_pull_back(shared);
  });
  std::vector<Scratch> scratch(shares.workers);
  WorkQueue queue(shares);
  in_parallel(shares.workers, [&](int worker) {
    EligibilityTile tile(program, batch, scratch[worker]);
    for (WorkQueue::Turn turn; queue.advance(turn);) {
      const Piece piece = shares.pieces[turn.share][turn.piece];
      const Group& trial = *piece.group;
      const Matrix own = sums[turn.share], state = states[turn.share];
      if (turn.piece == 0) std::fill_n(own[0], own.stride, 0.f);
      if (piece.done == trial.tiles) continue;
      if (piece.done == 0) {
        begin(state, first_state, trial);
        gather_counts(state, given, program, batch, trial);
        std::fill_n(own[1], most_states * own.stride, 0.f);
      }
      tile.move_to(trial, piece.done);
      tile.advance(state, state.data, own);
    }
  });
  add_up(d_parameters->typed_data(), sums, shares.workers);
}

// An exception, such as a failed allocation, must not pass through XLA.
template <auto run>
constexpr auto guarded = [](auto... arguments) {
  try {
    run(arguments...);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
};

// Nor through ctypes.
template <class Body>
const char* message_of(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

auto with_batch() {
  return ffi::Ffi::Bind().Attr<Layout>("layout").Arg<Integers>().Arg<Integers>().Arg<Keys>().Arg<Integers>()
      .Arg<ffi::AnyBuffer>().Arg<Floats>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(forward, guarded<run_forward>,
                              with_batch().Arg<Floats>().Ret<Integers>().Ret<Floats>().Ret<Floats>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(backward, guarded<run_backward>,
                              with_batch().Arg<Floats>().Arg<Integers>().Arg<Floats>().Arg<Floats>().RemainingArgs()
                                  .Ret<Floats>().Ret<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(traces, guarded<run_traces>,
                              with_batch().Arg<Floats>().RemainingArgs().Ret<Floats>());

extern "C" void add_kernel(int64_t hash, void (*forward)(const void*), void (*backward)(const void*),
                           void (*passes)(const void*)) {
  Kernels::add(hash, {forward, backward, passes});
}

// These two return null, or else the message of what went wrong.
extern "C" const char* open_stepper(void** stepper, const int32_t* layout, const StepperArrays* arrays) {
  return message_of([&] { *stepper = new Stepper(Numbers(layout), *arrays); });
}

extern "C" const char* advance_stepper(void* stepper, int time, int steps) {
  return message_of([&] { static_cast<Stepper*>(stepper)->advance(time, steps); });
}

extern "C" void refresh_stepper(void* stepper) { static_cast<Stepper*>(stepper)->take_up_parameters(); }

extern "C" int64_t find_spikes(void* stepper, int signal, int trial, const Spike** first) {
  const std::vector<Spike>& spikes = static_cast<Stepper*>(stepper)->spikes(signal, trial);
  *first = spikes.data();
  return spikes.size();
}

extern "C" void close_stepper(void* stepper) { delete static_cast<Stepper*>(stepper); }
