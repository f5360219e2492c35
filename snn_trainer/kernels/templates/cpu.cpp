// The two entry points of the native CPU back end. network.h describes their arguments.
#include "tile.h"

namespace {

Matrix rows_in(const BE::Tensor& tensor) { return {data<float>(tensor), tensor.size(tensor.ndim() - 1)}; }

int tiles_in(const Group& group) { return (group.lengths[0] + TILE - 1) / TILE; }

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
  std::vector<Scratch> scratch(net.shares.size());
  in_parallel(int(net.shares.size()), [&](int worker) {
    Tile tile(net, scratch[worker], false);
    const Matrix own_counts{scratch[worker].take(GROUP * counts.size(1)), counts.size(1)};
    for (const Group& group : net.shares[worker]) {
      gather(tile.state, rows_in(first_state), group);
      std::fill_n(own_counts.data, GROUP * own_counts.stride, 0.f);
      for (int index = 0; index < tiles_in(group); ++index) {
        if (checkpoints.size(0)) scatter(rows_in(checkpoints).from(ptrdiff_t(index) * net.trials), tile.state, group);
        tile.move_to(group, index);
        const Activity& output = tile.forward(own_counts);
        tile.for_rows([&](int row, ptrdiff_t at) { std::copy_n(output.row(row), out.stride, out[at]); });
      }
      clear_past_ends(out, net, group);
      scatter(rows_in(counts), own_counts, group);
      scatter(rows_in(last_state), tile.state, group);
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
  const int workers = int(net.shares.size());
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

  std::vector<Scratch> scratch(workers);
  std::vector<const float*> sums(workers);
  in_parallel(workers, [&](int worker) {
    Scratch& own = scratch[worker];
    Tile tile(net, own, true);
    const Gradients d{own.zeros(size),
                      {own.take(GROUP * net.state_size), net.state_size},
                      {own.take(GROUP * d_counts.size(1)), d_counts.size(1)},
                      {own.zeros(Tile::ROWS * sent_stride), sent_stride},
                      zeros,
                      weights.data(),
                      feedback.data()};
    sums[worker] = d.parameters;
    for (const Group& group : net.shares[worker]) {
      gather(d.state, rows_in(d_last_state), group);
      gather(d.counts, rows_in(d_counts), group);
      for (int index = tiles_in(group) - 1; index >= 0; --index) {
        gather(tile.state, rows_in(checkpoints).from(ptrdiff_t(index) * net.trials), group);
        tile.move_to(group, index);
        tile.forward({nullptr, 0});
        tile.for_rows([&](int row, ptrdiff_t at) { std::copy_n(d_out[at], d_out.stride, d.sent[row]); });
        tile.backward(d, of_inputs);
        if (of_inputs) tile.for_rows([&](int row, ptrdiff_t at) { std::copy_n(d.sent[row], d_in.stride, d_in[at]); });
      }
      if (of_inputs) clear_past_ends(d_in, net, group);
      scatter(rows_in(d_first_state), d.state, group);
    }
  });

  const int adders = workers > 4 ? workers : 1;  // Starting threads costs more than a few short sums.
  in_parallel(adders, [&](int adder) {
    const size_t vectors = size / LANES;
    for (size_t i = vectors * adder / adders; i < vectors * (adder + 1) / adders; ++i) {
      Real total{};
      for (const float* sum : sums) total += load(sum + i * LANES);
      store(data<float>(d_parameters) + i * LANES, total);
    }
  });
}
