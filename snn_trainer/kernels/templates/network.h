// The arguments that both passes share, as cpu.py packs them, and how trials are dealt into shares.
//
// layout:      first step, threads, steps; then each layer's Description.
// parameters:  for each layer, rows of `stride` floats: bias, constants, weights, recurrent weights.
// state:       for each trial and layer, rows of `stride` floats: state variables, then a recurrent layer's output.
// inputs:      (steps, trials, channels) of uint8 or float; or an int32 spike list (trials, capacity).
#pragma once
#include <numeric>
#include "brainevent/common.h"
#include "products.h"
#include "rows.h"

namespace {

#include "cells.h"  // Generated: TILE, the cells, and their table CELLS.

// Trials run in groups, so that the dense backward product reuses each weight from a register.
constexpr int GROUP = 8;

struct Description {
  int32_t cell, inputs, size, stride, recurrent, position, dropout;
  float noise;
};

struct Layer : Description {
  CellRows rows;
  ptrdiff_t bias, constants, weights, feedback;  // Offsets into the parameters.
  ptrdiff_t state, last_output, count;           // Offsets into one trial's state and counts.
};

// Trials of like length, the longest first.
struct Group {
  int size, trials[GROUP], lengths[GROUP];
  int tiles() const { return (lengths[0] + TILE - 1) / TILE; }
};

// One tile's work on a group. A group with no tiles still has one piece, in which its results are cleared.
struct Piece {
  const Group* group;
  int done;  // The group's pieces before this one.
  bool is_last() const { return done + 1 >= group->tiles(); }
};

template <class T>
T* data(const BE::Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

struct Network {
  int start, steps, trials, workers, widest = 0;
  ptrdiff_t state_size = 0;
  std::vector<Layer> layers;
  std::vector<Group> groups;
  std::vector<std::vector<Piece>> shares;  // More than there are workers, so that a quick one can do more.
  const float* parameters;
  const uint32_t* keys;
  BE::Tensor inputs;

  Network(const BE::Tensor& layout, const BE::Tensor& parameters, const BE::Tensor& inputs, const BE::Tensor& lengths,
          const BE::Tensor& keys)
      : trials(int(lengths.size(0))), parameters(data<float>(parameters)), keys(data<uint32_t>(keys)), inputs(inputs) {
    const int32_t* numbers = data<int32_t>(layout);
    start = numbers[0], steps = numbers[2];
    ptrdiff_t parameter = 0, count = 0;
    for (int at = 3; at < layout.size(0); at += sizeof(Description) / sizeof(int32_t)) {
      Layer l;
      std::memcpy(static_cast<void*>(static_cast<Description*>(&l)), numbers + at, sizeof(Description));
      const ptrdiff_t stride = l.stride;
      l.rows = CELLS[l.cell];
      l.bias = parameter;
      l.constants = l.bias + stride;
      l.weights = l.constants + l.rows.constants * stride;
      l.feedback = l.weights + l.inputs * stride;
      parameter = l.feedback + l.recurrent * l.size * stride;
      l.state = state_size;
      l.last_output = l.state + l.rows.states * stride;
      state_size = l.last_output + l.recurrent * stride;
      l.count = count, count += stride;
      widest = std::max({widest, l.stride, l.inputs + PANEL});
      layers.push_back(l);
    }
    deal(data<int32_t>(lengths), numbers[1]);
  }

  ConstMatrix matrix(const Layer& layer, ptrdiff_t offset) const { return {parameters + offset, layer.stride}; }

 private:
  // The shares depend on the lengths alone, never on timing: that keeps sums, and so results, the same in every run.
  void deal(const int32_t* lengths, int threads) {
    std::vector<int> order(trials);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return lengths[a] > lengths[b]; });
    const int real = int(std::count_if(lengths, lengths + trials, [&](int length) { return length > start; }));
    const int size = std::clamp((real + threads - 1) / threads, 1, GROUP);
    shares.resize(std::clamp((real + size - 1) / size, 1, threads + threads / 2));
    workers = std::min(threads, int(shares.size()));
    groups.resize((trials + size - 1) / size);
    std::vector<int64_t> load(shares.size());
    for (int first = 0; first < trials; first += size) {
      const size_t idlest = std::min_element(load.begin(), load.end()) - load.begin();
      Group& group = groups[first / size];
      group.size = std::min(size, trials - first);
      for (int g = 0; g < group.size; ++g) {
        group.trials[g] = order[first + g];
        load[idlest] += group.lengths[g] = std::clamp(lengths[order[first + g]] - start, 0, steps);
      }
      for (int done = 0; done < std::max(group.tiles(), 1); ++done) shares[idlest].push_back({&group, done});
    }
  }
};

}  // namespace
