// What a layer receives over a tile: one row for each step of each trial, multiplied in the cheaper of two ways.
#pragma once
#include "products.h"
#include "workers.h"

namespace {

// The shares of non-zero values above which the dense products are the faster.
constexpr float DENSE_PRODUCT = 0.4f, DENSE_OUTER_PRODUCT = 0.25f;

class Activity {
  int width_, words_;
  Matrix values_;
  uint64_t* bits_;  // Which values are not zero.
  int* starts_;
  Event* events_;
  int rows_ = 0;
  bool only_events_ = false;

  bool is_dense(int first, int rows, float share) const {
    return !only_events_ && starts_[first + rows] - starts_[first] > share * rows * width_;
  }

  EventRows events(int first, int rows) {
    if (!only_events_) {
      Event* event = events_ + starts_[first];
      for (int r = first; r < first + rows; ++r)
        for (int word = 0; word < words_; ++word)
          for (uint64_t bits = bits_[r * words_ + word]; bits; bits &= bits - 1) {
            const int index = word * 64 + __builtin_ctzll(bits);
            *event++ = {index, values_[r][index]};
          }
    }
    return {events_, starts_ + first};
  }

 public:
  Activity() = default;
  Activity(Scratch& scratch, int rows, int width) : width_(width), words_((width + 63) / 64) {
    const int stride = 64 * words_ + 16;
    values_ = {scratch.take(size_t(rows) * stride), stride};
    bits_ = scratch.take<uint64_t>(size_t(rows) * words_);
    starts_ = scratch.take<int>(rows + 1);
    events_ = scratch.take<Event>(size_t(rows) * width);
    starts_[0] = 0;
  }

  void clear() { rows_ = 0; }
  const float* row(int r) const { return values_[r]; }

  // Write the row that `next` points to, then `push` it.
  float* next() const { return values_[rows_]; }
  void push() {
    const float* values = next();
    int count = starts_[rows_];
    for (int word = 0; word < words_; ++word, values += 64) {
      uint64_t bits = 0;
      ST_UNROLL for (int i = 0; i < 64; i += LANES) bits |= nonzero(load(values + i)) << i;
      if (const int left = width_ - 64 * word; left < 64) bits &= (uint64_t(1) << left) - 1;
      bits_[rows_ * words_ + word] = bits;
      count += __builtin_popcountll(bits);
    }
    starts_[++rows_] = count;
  }

  // Push one step of a spike list, whose positions for that step begin at `base`. Returns the next step's first.
  const int32_t* push_spikes(const int32_t* spike, const int32_t* end, int64_t base) {
    only_events_ = true;
    Event* event = events_ + starts_[rows_];
    for (int last = -1; spike != end && *spike < base + width_; ++spike) {
      const int index = int(*spike - base);
      if (index > last) *event++ = {last = index, 1.f};
      else if (last >= 0) event[-1].value += 1;
    }
    starts_[++rows_] = int(event - events_);
    return spike;
  }

  // out = start + (rows from `first` on) weights
  void multiply(Matrix out, ConstMatrix start, ConstMatrix weights, int columns, int first = 0) {
    const int rows = rows_ - first;
    if (is_dense(first, rows, DENSE_PRODUCT))
      dense_product(out, start, {values_[first], values_.stride, 1}, {weights.data, weights.stride, PANEL}, rows,
                    width_, columns);
    else
      event_product(out, start, events(first, rows), weights, rows, columns);
  }

  // d_weights += transpose(all rows) d_current
  void add_weight_gradient(Matrix d_weights, ConstMatrix d_current, int columns) {
    if (is_dense(0, rows_, DENSE_OUTER_PRODUCT))
      dense_product(d_weights, d_weights, {values_.data, 1, values_.stride}, {d_current.data, d_current.stride, PANEL},
                    width_, rows_, columns);
    else
      event_outer_product(d_weights, events(0, rows_), d_current, rows_, columns);
  }
};

}  // namespace
