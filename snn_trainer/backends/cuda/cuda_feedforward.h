// A block without recurrence: a thread takes one neuron of one trial through time.
//
// Memory sets the pace. So a whole tile of steps is loaded before the first is used, and only the state at the start
// of each tile is saved: the backward pass replays the tile in registers.
#include "cuda_neuron.h"

namespace {

// Going forward, room for four CUDA blocks is asked for, which holds a thread to 128 registers.
constexpr int FEEDFORWARD_THREADS = 128;

template <class Cell>
__global__ void __launch_bounds__(FEEDFORWARD_THREADS, 4) feedforward_forward(const Forward a) {
  constexpr int S = Cell::STATES, H = Cell::WIDTH;
  const size_t plane = size_t(a.trials) * H, me = size_t(blockIdx.x) * FEEDFORWARD_THREADS + threadIdx.x;
  if (me >= plane) return;
  const size_t series = a.steps * plane;
  const int length = a.lengths[me / H];
  Values<Cell::CONSTANTS> k;
  Values<S> s;
  k.load(a.constants + me % H, H);
  s.load(a.first_state + me, plane);

  for (int start = 0; start < a.steps; start += TILE) {
    const size_t at = start * plane + me;
    Values<Cell::PORTS> in[TILE];
    ST_UNROLL for (int i = 0; i < TILE; ++i) {
      if (start + i < length) in[i].load(a.currents + at + i * plane, series);
    }
    if (a.saved) s.store(a.saved + start / TILE * S * plane + me, plane);
    ST_UNROLL for (int i = 0; i < TILE; ++i) {
      Values<Cell::OUTPUTS> out;
      if (start + i < length) Cell::forward(k.at, s.at, in[i].at, out.at);
      if (start + i < a.steps) out.store(a.outputs + at + i * plane, series);
    }
  }
  s.store(a.last_state + me, plane);
}

template <class Cell>
__global__ void __launch_bounds__(FEEDFORWARD_THREADS) feedforward_backward(const Backward a) {
  constexpr int S = Cell::STATES, H = Cell::WIDTH;
  const size_t plane = size_t(a.trials) * H, me = size_t(blockIdx.x) * FEEDFORWARD_THREADS + threadIdx.x;
  if (me >= plane) return;
  const size_t series = a.steps * plane;
  const int length = a.lengths[me / H];
  Values<Cell::CONSTANTS> k, dk;
  Values<S> ds;
  k.load(a.constants + me % H, H);
  ds.load(a.d_last_state + me, plane);
  clear<Cell::PORTS>(a.d_currents + me, plane, length, a.steps);

  for (int tile = (length + TILE - 1) / TILE - 1; tile >= 0; --tile) {
    const size_t at = tile * TILE * plane + me;
    const int left = length - tile * TILE;
    Values<Cell::PORTS> in[TILE], d_in;
    Values<Cell::OUTPUTS> d_out[TILE], unused;
    Values<S> before[TILE];
    before[0].load(a.saved + tile * S * plane + me, plane);
    ST_UNROLL for (int i = 0; i < TILE; ++i) {
      if (i >= left) continue;
      in[i].load(a.currents + at + i * plane, series);
      d_out[i].load(a.d_outputs + at + i * plane, series);
    }
    ST_UNROLL for (int i = 1; i < TILE; ++i) {
      before[i] = before[i - 1];
      Cell::forward(k.at, before[i].at, in[i - 1].at, unused.at);
    }
    ST_UNROLL for (int i = TILE - 1; i >= 0; --i) {
      if (i >= left) continue;
      Cell::backward(k.at, before[i].at, in[i].at, ds.at, d_out[i].at, d_in.at, dk.at);
      d_in.store(a.d_currents + at + i * plane, series);
    }
  }
  ds.store(a.d_first_state + me, plane);
  dk.store(a.d_constants + me, plane);
}

}  // namespace
