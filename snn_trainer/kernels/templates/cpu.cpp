// The two entry points of the native CPU back end. network.h describes their arguments.
#include "rota.h"
#include "tile.h"

namespace {

Matrix rows_in(const BE::Tensor& tensor) { return {data<float>(tensor), tensor.size(tensor.ndim() - 1)}; }

Matrix for_group(Scratch& scratch, ptrdiff_t width) { return {scratch.take(GROUP * width), width}; }

// What a share keeps from one piece to the next: its group's state and counts, or their gradients.
struct Carry {
  Matrix state, counts;
  float* d_parameters;
};

std::vector<Carry> carries_for(const Network& net, Scratch& scratch, ptrdiff_t counts, size_t parameters) {
  std::vector<Carry> carries(net.shares.size());
  for (Carry& carry : carries)
    carry = {for_group(scratch, net.state_size), for_group(scratch, counts), scratch.take(parameters)};
  return carries;
}

void gather(Matrix own, ConstMatrix all, const Group& group) {
  for (int g = 0; g < group.size; ++g) std::copy_n(all[group.trials[g]], all.stride, own[g]);
}

void scatter(Matrix all, ConstMatrix own, const Group& group) {
  for (int g = 0; g < group.size; ++g) std::copy_n(own[g], all.stride, all[group.trials[g]]);
}

// XLA does not clear the buffers that it hands over.
void clear_past_ends(Matrix all, const Network& net, const Group& group) {
  for (int g = 0; g < group.size; ++g)
    for (ptrdiff_t t = group.lengths[g]; t < net.steps; ++t)
      std::fill_n(all[t * net.trials + group.trials[g]], all.stride, 0.f);
}

}  // namespace

// `checkpoints` is (tiles, trials, state), with no tiles where no backward pass follows.
static void forward(const BE::Tensor layout, const BE::Tensor parameters, const BE::Tensor inputs,
                    const BE::Tensor lengths, const BE::Tensor keys, const BE::Tensor first_state, BE::Tensor outputs,
                    BE::Tensor counts, BE::Tensor last_state, BE::Tensor checkpoints) {
  const Network net(layout, parameters, inputs, lengths, keys);
  const Matrix out = rows_in(outputs);
  Scratch shared;
  const std::vector<Carry> carries = carries_for(net, shared, counts.size(1), 0);
  std::vector<Scratch> scratch(net.workers);
  Rota rota(net.shares);
  in_parallel(net.workers, [&](int worker) {
    Tile tile(net, scratch[worker], false);
    for (Rota::Turn turn; rota.advance(turn);) {
      const Piece piece = net.shares[turn.share][turn.piece];
      const Group& group = *piece.group;
      const Carry& own = carries[turn.share];
      if (piece.done == 0) {
        gather(own.state, rows_in(first_state), group);
        std::fill_n(own.counts.data, GROUP * own.counts.stride, 0.f);
      }
      if (const ptrdiff_t index = piece.done; index < group.tiles()) {
        if (checkpoints.size(0)) scatter(rows_in(checkpoints).from(index * net.trials), own.state, group);
        tile.move_to(group, int(index));
        const Activity& output = tile.forward(own.state, own.counts);
        tile.for_rows([&](int row, ptrdiff_t at) { std::copy_n(output.row(row), out.stride, out[at]); });
      }
      if (!piece.is_last()) continue;
      clear_past_ends(out, net, group);
      scatter(rows_in(counts), own.counts, group);
      scatter(rows_in(last_state), own.state, group);
    }
  });
}

// `d_inputs` is empty where the inputs need no gradient.
static void backward(const BE::Tensor layout, const BE::Tensor parameters, const BE::Tensor inputs,
                     const BE::Tensor lengths, const BE::Tensor keys, const BE::Tensor checkpoints,
                     const BE::Tensor d_outputs, const BE::Tensor d_counts, const BE::Tensor d_last_state,
                     BE::Tensor d_parameters, BE::Tensor d_inputs, BE::Tensor d_first_state) {
  const Network net(layout, parameters, inputs, lengths, keys);
  const bool of_inputs = d_inputs.size(0) > 0;
  const size_t size = parameters.size(0);
  const Matrix d_out = rows_in(d_outputs), d_in = rows_in(d_inputs);

  Scratch shared;
  std::vector<Right> weights(net.layers.size()), feedback(net.layers.size());
  auto transposed = [&](const Layer& layer, ptrdiff_t offset, int rows) {
    return pack_transposed(shared.take(transposed_size(rows, layer.size)), net.matrix(layer, offset), rows, layer.size);
  };
  for (size_t i = 0; i < net.layers.size(); ++i) {
    const Layer& layer = net.layers[i];
    if (i > 0 || of_inputs) weights[i] = transposed(layer, layer.weights, layer.inputs);
    if (layer.recurrent) feedback[i] = transposed(layer, layer.feedback, layer.size);
  }
  const float* zeros = shared.zeros(net.widest);
  ptrdiff_t sent_stride = of_inputs ? net.widest : 0;
  for (const Layer& layer : net.layers) sent_stride = std::max<ptrdiff_t>(sent_stride, layer.stride);

  const std::vector<Carry> carries = carries_for(net, shared, d_counts.size(1), size);
  std::vector<Scratch> scratch(net.workers);
  Rota rota(net.shares);
  in_parallel(net.workers, [&](int worker) {
    Tile tile(net, scratch[worker], true);
    const Matrix state = for_group(scratch[worker], net.state_size);
    const Matrix sent{scratch[worker].zeros(Tile::ROWS * sent_stride), sent_stride};
    for (Rota::Turn turn; rota.advance(turn);) {
      const Piece piece = net.shares[turn.share][turn.piece];
      const Group& group = *piece.group;
      const Carry& own = carries[turn.share];
      if (turn.piece == 0) std::fill_n(own.d_parameters, size, 0.f);
      if (piece.done == 0) {
        gather(own.state, rows_in(d_last_state), group);
        gather(own.counts, rows_in(d_counts), group);
      }
      if (const ptrdiff_t index = group.tiles() - 1 - piece.done; index >= 0) {
        gather(state, rows_in(checkpoints).from(index * net.trials), group);
        tile.move_to(group, int(index));
        tile.forward(state, {nullptr, 0});
        tile.for_rows([&](int row, ptrdiff_t at) { std::copy_n(d_out[at], d_out.stride, sent[row]); });
        const Gradients d{own.d_parameters, own.state, own.counts, sent, zeros, weights.data(), feedback.data()};
        tile.backward(d, of_inputs);
        if (of_inputs) tile.for_rows([&](int row, ptrdiff_t at) { std::copy_n(sent[row], d_in.stride, d_in[at]); });
      }
      if (!piece.is_last()) continue;
      if (of_inputs) clear_past_ends(d_in, net, group);
      scatter(rows_in(d_first_state), own.state, group);
    }
  });

  const int adders = net.workers > 4 ? net.workers : 1;  // Starting threads costs more than a few short sums.
  in_parallel(adders, [&](int adder) {
    const size_t vectors = size / LANES;
    for (size_t i = vectors * adder / adders; i < vectors * (adder + 1) / adders; ++i) {
      Real total{};
      for (const Carry& carry : carries) total += load(carry.d_parameters + i * LANES);
      store(data<float>(d_parameters) + i * LANES, total);
    }
  });
}
