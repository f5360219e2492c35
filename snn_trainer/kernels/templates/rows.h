// A generated cell, applied to all of a layer's neurons for one step of a group's trials. Each matrix has a row for
// each trial. Several quantities (constants, state) lie `stride` floats apart.
#pragma once
#include "products.h"

namespace {

struct Neurons {
  int size, trials;
  ptrdiff_t stride;
  const float* constants;
};

// Each may be null: `before` receives the state before the step, `echo` a copy of the output, and `count` its sum.
template <class Cell>
void forward_rows(Neurons n, ConstMatrix current, Matrix state, Matrix output, Matrix before, Matrix echo,
                  Matrix count) {
  for (int i = 0; i < n.size; i += LANES) {
    Real k[Cell::CONSTANTS + 1], s[Cell::STATES];
    ST_UNROLL for (int c = 0; c < Cell::CONSTANTS; ++c) k[c] = load(n.constants + c * n.stride + i);
    for (int g = 0; g < n.trials; ++g) {
      ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) s[c] = load(state[g] + c * n.stride + i);
      if (before.data) ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) store(before[g] + c * n.stride + i, s[c]);
      const Real out = Cell::forward(k, s, load(current[g] + i));
      ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) store(state[g] + c * n.stride + i, s[c]);
      store(output[g] + i, out);
      if (echo.data) store(echo[g] + i, out);
      if (count.data) store(count[g] + i, load(count[g] + i) + out);
    }
  }
}

// The output's gradient comes in three parts. `current` is replaced by its own gradient.
// `d_vectors` accumulates the gradient of the bias, then those of the constants.
template <class Cell>
void backward_rows(Neurons n, Matrix current, ConstMatrix before, ConstMatrix d_sent, ConstMatrix d_count,
                   ConstMatrix d_fed_back, Matrix d_state, float* d_vectors) {
  for (int i = 0; i < n.size; i += LANES) {
    Real k[Cell::CONSTANTS + 1], dk[Cell::CONSTANTS + 1], s[Cell::STATES], ds[Cell::STATES];
    Real d_bias = load(d_vectors + i);
    ST_UNROLL for (int c = 0; c < Cell::CONSTANTS; ++c)
      k[c] = load(n.constants + c * n.stride + i), dk[c] = load(d_vectors + (c + 1) * n.stride + i);
    for (int g = 0; g < n.trials; ++g) {
      ST_UNROLL for (int c = 0; c < Cell::STATES; ++c)
        s[c] = load(before[g] + c * n.stride + i), ds[c] = load(d_state[g] + c * n.stride + i);
      const Real d_output = load(d_sent[g] + i) + load(d_count[g] + i) + load(d_fed_back[g] + i);
      const Real d_current = Cell::backward(k, s, load(current[g] + i), ds, d_output, dk);
      ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) store(d_state[g] + c * n.stride + i, ds[c]);
      store(current[g] + i, d_current);
      d_bias += d_current;
    }
    store(d_vectors + i, d_bias);
    ST_UNROLL for (int c = 0; c < Cell::CONSTANTS; ++c) store(d_vectors + (c + 1) * n.stride + i, dk[c]);
  }
}

struct CellRows {
  int constants, states;
  void (*forward)(Neurons, ConstMatrix, Matrix, Matrix, Matrix, Matrix, Matrix);
  void (*backward)(Neurons, Matrix, ConstMatrix, ConstMatrix, ConstMatrix, ConstMatrix, Matrix, float*);
};

template <class Cell>
constexpr CellRows rows_of() {
  return {Cell::CONSTANTS, Cell::STATES, forward_rows<Cell>, backward_rows<Cell>};
}

}  // namespace
