// TILE steps of one group of trials through every layer, in buffers small enough to stay in the cache.
// The backward pass replays a tile from its saved first state, so no (steps, trials, neurons) array ever exists.
#pragma once
#include "activity.h"
#include "draws.h"
#include "network.h"

namespace {

// Where the backward pass reads and adds its gradients. `state` and `counts` hold the group's own trials.
struct Gradients {
  float* parameters;
  Matrix state, counts;
  Matrix sent;  // Of a layer's output over the tile; then, overwritten, of its input.
  const float* zeros;
  const Right *weights, *feedback;  // Each layer's, transposed.
};

class Tile {
  struct Buffers {
    Activity input, fed_back;
    Matrix current, before;
  };
  const Network& net_;
  std::vector<Buffers> buffers_;  // One more than there are layers: the last holds the chain's output.
  const Group* group_;
  int first_step_, steps_;
  int rows_[TILE + 1];  // Step t has the rows from rows_[t] on, one for each trial that has not ended.

  Draws draws(const Layer& layer, int t, int g, bool noise) const {
    return {net_.keys[group_->trials[g]], uint32_t(net_.start + first_step_ + t), uint32_t(2 * layer.position + noise)};
  }
  int alive(int t) const { return rows_[t + 1] - rows_[t]; }
  Neurons neurons(const Layer& layer, int t) const {
    return {layer.size, alive(t), layer.stride, net_.parameters + layer.constants};
  }
  void drop_out(Matrix values, const Layer& layer, int t) const {
    if (!layer.dropout) return;
    for (int g = 0; g < alive(t); ++g) drop(values[g], layer.size, layer.dropout, draws(layer, t, g, false));
  }

  template <class T>
  void read_dense_inputs(Activity& input, int channels) {
    for_rows([&](int, ptrdiff_t at) {
      const T* __restrict from = data<T>(net_.inputs) + at * channels;
      float* __restrict to = input.next().data;
      int c = 0;
      for (; c + 16 <= channels; c += 16)
        for (int i = 0; i < 16; ++i) to[c + i] = from[c + i];
      for (; c < channels; ++c) to[c] = from[c];
      input.push(1);
    });
  }

  void read_inputs() {
    Activity& input = buffers_[0].input;
    const int channels = net_.layers[0].inputs;
    input.clear();
    if (net_.inputs.dtype() == BE::DType::UInt8) return read_dense_inputs<uint8_t>(input, channels);
    if (net_.inputs.dtype() == BE::DType::Float32) return read_dense_inputs<float>(input, channels);
    const int64_t capacity = net_.inputs.size(1), base = int64_t(net_.start + first_step_) * channels;
    const int32_t *next[GROUP], *end[GROUP];
    for (int g = 0; g < alive(0); ++g) {
      end[g] = data<int32_t>(net_.inputs) + (group_->trials[g] + 1) * capacity;
      next[g] = std::lower_bound(end[g] - capacity, end[g], base);
    }
    for (int t = 0; t < steps_; ++t)
      for (int g = 0; g < alive(t); ++g) next[g] = input.push_spikes(next[g], end[g], base + int64_t(t) * channels);
  }

  void forward_layer(const Layer& layer, Buffers& own, Activity& output, Matrix state, Matrix counts) {
    own.input.multiply(own.current, {net_.parameters + layer.bias, 0}, net_.matrix(layer, layer.weights), layer.size);
    own.fed_back.clear();
    output.clear();
    for (int t = 0; t < steps_; ++t) {
      const Matrix current = own.current.from(rows_[t]);
      const Matrix last_output = state.from(0, int(layer.last_output));
      Matrix echo{};
      if (layer.recurrent) {
        if (t == 0)
          for (int g = 0; g < alive(t); ++g) std::copy_n(last_output[g], layer.stride, own.fed_back.next()[g]);
        own.fed_back.push(alive(t));
        own.fed_back.multiply(current, current, net_.matrix(layer, layer.feedback), layer.size, rows_[t]);
        echo = t + 1 < steps_ ? own.fed_back.next() : last_output;
      }
      if (layer.noise)
        for (int g = 0; g < alive(t); ++g) add_noise(current[g], layer.size, layer.noise, draws(layer, t, g, true));
      layer.rows.forward(neurons(layer, t), current, state.from(0, int(layer.state)), output.next(),
                         own.before.data ? own.before.from(rows_[t]) : Matrix{}, echo,
                         counts.data ? counts.from(0, int(layer.count)) : Matrix{});
      drop_out(output.next(), layer, t);
      output.push(alive(t));
    }
  }

  void backward_layer(int index, const Gradients& d, bool of_input) {
    const Layer& layer = net_.layers[index];
    Buffers& own = buffers_[index];
    const ConstMatrix zeros{d.zeros, 0};
    for (int t = steps_ - 1; t >= 0; --t) {
      const int row = rows_[t];
      drop_out(d.sent.from(row), layer, t);
      layer.rows.backward(neurons(layer, t), own.current.from(row), own.before.from(row), d.sent.from(row),
                          d.counts.from(0, int(layer.count)),
                          layer.recurrent ? ConstMatrix(d.state.from(0, int(layer.last_output))) : zeros,
                          d.state.from(0, int(layer.state)), d.parameters + layer.bias);
      if (layer.recurrent)
        dense_product(d.state.from(0, int(layer.last_output)), zeros, {own.current[rows_[t]], layer.stride, 1},
                      d.feedback[index], alive(t), layer.size, layer.size);
    }
    own.input.add_weight_gradient({d.parameters + layer.weights, layer.stride}, own.current, layer.size);
    if (layer.recurrent)
      own.fed_back.add_weight_gradient({d.parameters + layer.feedback, layer.stride}, own.current, layer.size);
    if (of_input)
      dense_product(d.sent, zeros, {own.current.data, layer.stride, 1}, d.weights[index], rows_[steps_], layer.size,
                    layer.inputs);
  }

 public:
  static constexpr int ROWS = TILE * GROUP;

  Tile(const Network& net, Scratch& scratch, bool for_backward) : net_(net), buffers_(net.layers.size() + 1) {
    for (size_t i = 0; i < net.layers.size(); ++i) {
      const Layer& layer = net.layers[i];
      const ptrdiff_t kept = layer.rows.states * layer.stride;
      buffers_[i].input = Activity(scratch, ROWS, layer.inputs);
      if (layer.recurrent) buffers_[i].fed_back = Activity(scratch, ROWS, layer.size);
      buffers_[i].current = {scratch.take(ROWS * size_t(layer.stride)), layer.stride};
      buffers_[i].before = {for_backward ? scratch.take(ROWS * kept) : nullptr, kept};
    }
    buffers_.back().input = Activity(scratch, ROWS, net.layers.back().size);
  }

  void move_to(const Group& group, int tile) {
    group_ = &group, first_step_ = tile * TILE, steps_ = std::min(TILE, group.lengths[0] - first_step_);
    rows_[0] = 0;
    for (int t = 0, alive = group.size; t < steps_; ++t) {
      while (group.lengths[alive - 1] <= first_step_ + t) --alive;
      rows_[t + 1] = rows_[t] + alive;
    }
  }

  // Calls body(row, the row's place in a (steps, trials) array).
  template <class Body>
  void for_rows(Body body) const {
    for (int t = 0; t < steps_; ++t)
      for (int g = 0; g < alive(t); ++g) body(rows_[t] + g, ptrdiff_t(first_step_ + t) * net_.trials + group_->trials[g]);
  }

  // Advances `state`, and adds to `counts` unless it is null. Both hold the group's own trials.
  const Activity& forward(Matrix state, Matrix counts) {
    read_inputs();
    for (size_t i = 0; i < net_.layers.size(); ++i)
      forward_layer(net_.layers[i], buffers_[i], buffers_[i + 1].input, state, counts);
    return buffers_.back().input;
  }

  void backward(const Gradients& d, bool of_inputs) {
    for (int i = int(net_.layers.size()) - 1; i >= 0; --i) backward_layer(i, d, i > 0 || of_inputs);
  }
};

}  // namespace
