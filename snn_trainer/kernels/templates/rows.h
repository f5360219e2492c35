// A generated cell, applied to all of a layer's neurons for one trial and step.
// Arrays with several quantities (constants, state) hold one row of `stride` floats for each.
#pragma once
#include "simd.h"

namespace {

// Each may be null: `before` receives the state before the step, `echo` a copy of the output, and `count` its sum.
template <class Cell>
void forward_row(int size, ptrdiff_t stride, const float* constants, const float* current, float* state, float* output,
                 float* before, float* echo, float* count) {
  for (int i = 0; i < size; i += LANES) {
    Real k[Cell::CONSTANTS + 1], s[Cell::STATES];
    ST_UNROLL for (int c = 0; c < Cell::CONSTANTS; ++c) k[c] = load(constants + c * stride + i);
    ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) s[c] = load(state + c * stride + i);
    if (before) ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) store(before + c * stride + i, s[c]);
    const Real out = Cell::forward(k, s, load(current + i));
    ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) store(state + c * stride + i, s[c]);
    store(output + i, out);
    if (echo) store(echo + i, out);
    if (count) store(count + i, load(count + i) + out);
  }
}

// The output's gradient comes in three parts. `current` is replaced by its own gradient.
// `d_vectors` accumulates the gradient of the bias, then those of the constants.
template <class Cell>
void backward_row(int size, ptrdiff_t stride, const float* constants, float* current, const float* before,
                  const float* d_sent, const float* d_count, const float* d_fed_back, float* d_state, float* d_vectors) {
  for (int i = 0; i < size; i += LANES) {
    Real k[Cell::CONSTANTS + 1], dk[Cell::CONSTANTS + 1], s[Cell::STATES], ds[Cell::STATES];
    ST_UNROLL for (int c = 0; c < Cell::CONSTANTS; ++c)
      k[c] = load(constants + c * stride + i), dk[c] = load(d_vectors + (c + 1) * stride + i);
    ST_UNROLL for (int c = 0; c < Cell::STATES; ++c)
      s[c] = load(before + c * stride + i), ds[c] = load(d_state + c * stride + i);
    const Real d_output = load(d_sent + i) + load(d_count + i) + load(d_fed_back + i);
    const Real d_current = Cell::backward(k, s, load(current + i), ds, d_output, dk);
    ST_UNROLL for (int c = 0; c < Cell::CONSTANTS; ++c) store(d_vectors + (c + 1) * stride + i, dk[c]);
    ST_UNROLL for (int c = 0; c < Cell::STATES; ++c) store(d_state + c * stride + i, ds[c]);
    store(d_vectors + i, load(d_vectors + i) + d_current);
    store(current + i, d_current);
  }
}

struct CellRows {
  int constants, states;
  void (*forward)(int, ptrdiff_t, const float*, const float*, float*, float*, float*, float*, float*);
  void (*backward)(int, ptrdiff_t, const float*, float*, const float*, const float*, const float*, const float*, float*,
                   float*);
};

template <class Cell>
constexpr CellRows rows_of() {
  return {Cell::CONSTANTS, Cell::STATES, forward_row<Cell>, backward_row<Cell>};
}

}  // namespace
