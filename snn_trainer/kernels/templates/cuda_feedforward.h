// A layer without recurrence: a thread takes one neuron of one trial through time.
//
// Memory sets the pace. So a whole tile of steps is loaded before the first is used, and only the state at the start
// of each tile is saved: the backward pass replays the tile in registers.
#pragma once
#include "cuda_neuron.h"

namespace {

constexpr int FEEDFORWARD_THREADS = 128;

template <class Cell, int H>
__global__ void __launch_bounds__(FEEDFORWARD_THREADS) feedforward_forward(const Forward a) {
  constexpr int S = Cell::STATES;
  const size_t plane = size_t(a.trials) * H, me = size_t(blockIdx.x) * FEEDFORWARD_THREADS + threadIdx.x;
  if (me >= plane) return;
  const int length = a.lengths[me / H];
  Values<Cell::CONSTANTS> k;
  Values<S> s;
  k.load(a.constants + me % H, H);
  s.load(a.first_state + me, plane);

  for (int start = 0; start < a.steps; start += TILE) {
    const size_t at = start * plane + me;
    Real current[TILE];
    ST_UNROLL for (int i = 0; i < TILE; ++i) current[i] = start + i < length ? a.currents[at + i * plane] : 0;
    if (a.saved) s.store(a.saved + start / TILE * S * plane + me, plane);
    ST_UNROLL for (int i = 0; i < TILE; ++i) {
      const Real output = start + i < length ? Cell::forward(k.at, s.at, current[i]) : 0;
      if (start + i < a.steps) a.outputs[at + i * plane] = output;
    }
  }
  s.store(a.last_state + me, plane);
}

template <class Cell, int H>
__global__ void __launch_bounds__(FEEDFORWARD_THREADS) feedforward_backward(const Backward a) {
  constexpr int S = Cell::STATES;
  const size_t plane = size_t(a.trials) * H, me = size_t(blockIdx.x) * FEEDFORWARD_THREADS + threadIdx.x;
  if (me >= plane) return;
  const int length = a.lengths[me / H];
  Values<Cell::CONSTANTS> k, dk;
  Values<S> ds;
  k.load(a.constants + me % H, H);
  ds.load(a.d_last_state + me, plane);
  clear(a.d_currents + me, plane, length, a.steps);

  for (int tile = (length + TILE - 1) / TILE - 1; tile >= 0; --tile) {
    const size_t at = tile * TILE * plane + me;
    const int left = length - tile * TILE;
    Real current[TILE], d_output[TILE];
    Values<S> before[TILE];
    before[0].load(a.saved + tile * S * plane + me, plane);
    ST_UNROLL for (int i = 0; i < TILE; ++i) {
      current[i] = i < left ? a.currents[at + i * plane] : 0;
      d_output[i] = i < left ? a.d_outputs[at + i * plane] : 0;
    }
    ST_UNROLL for (int i = 1; i < TILE; ++i) {
      before[i] = before[i - 1];
      Cell::forward(k.at, before[i].at, current[i - 1]);
    }
    ST_UNROLL for (int i = TILE - 1; i >= 0; --i) {
      if (i >= left) continue;
      a.d_currents[at + i * plane] = Cell::backward(k.at, before[i].at, current[i], ds.at, d_output[i], dk.at);
    }
  }
  ds.store(a.d_first_state + me, plane);
  dk.store(a.d_constants + me, plane);
}

}  // namespace
