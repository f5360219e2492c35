// What a layer receives over a tile: one row for each step of each trial, multiplied in the cheaper of two ways.
#pragma once
#include <numeric>
#include "products.h"
#include "workers.h"

namespace {

// Costs, in units of one event's multiply-add on one register: a dense multiply-add, listing an event, and
// listing it by column as well. For 128 neurons on AVX2, the dense products win above 46 % and 37 % of non-zeros.
constexpr float DENSE_COST = 0.55f, LISTING_COST = 3, TRANSPOSING_COST = 8;

class Activity {
  int width_, words_;
  Matrix values_;
  uint64_t* bits_;  // Which values are not zero.
  int *starts_, *column_starts_;
  Event *events_, *column_events_;
  int rows_ = 0, listed_ = 0;  // Events are listed only for rows that need them.
  bool only_events_ = false;

  bool is_dense(int first, int rows, int columns, float overhead) const {
    const float vectors = (columns + LANES - 1) / LANES, events = starts_[first + rows] - starts_[first];
    return !only_events_ && events * (vectors + overhead) > DENSE_COST * vectors * rows * width_;
  }

  // Four at a time, which spares most of the unforeseeable branches. Up to SPILL entries past the end are overwritten.
  static constexpr int SPILL = 4;
  static ST_INLINE Event* list_word(Event* event, uint64_t bits, const float* values, int base) {
    Event* const end = event + __builtin_popcountll(bits);
    do {
      ST_UNROLL for (int i = 0; i < SPILL; ++i, bits &= bits - 1) {
        const int index = base + __builtin_ctzll(bits | uint64_t(1) << 63);
        *event++ = {index, values[index]};
      }
    } while (bits);
    return end;
  }

  EventRows events(int first, int rows) {
    if (!only_events_ && listed_ < first + rows) {
      if (first <= listed_) listed_ = first + rows;
      Event* event = events_ + starts_[first];
      for (int r = first; r < first + rows; ++r)
        for (int word = 0; word < words_; ++word)
          event = list_word(event, bits_[r * words_ + word], values_[r], word * 64);
    }
    return {events_, starts_ + first};
  }

  EventRows events_by_column() {
    const EventRows by_row = events(0, rows_);
    int* next = column_starts_ + 1;  // Each ends up where the next column starts.
    std::fill_n(column_starts_, width_ + 2, 0);
    for (int e = 0; e < starts_[rows_]; ++e) ++next[by_row.events[e].index + 1];
    std::partial_sum(next, next + width_, next);
    for (int r = 0, e = 0; r < rows_; ++r)
      for (const int end = starts_[r + 1]; e < end; ++e)
        column_events_[next[by_row.events[e].index]++] = {r, by_row.events[e].value};
    return {column_events_, column_starts_};
  }

 public:
  Activity() = default;
  Activity(Scratch& scratch, int rows, int width) : width_(width), words_((width + 63) / 64) {
    const int stride = 64 * words_ + 16;
    values_ = {scratch.take(size_t(rows) * stride), stride};
    bits_ = scratch.take<uint64_t>(size_t(rows) * words_);
    starts_ = scratch.take<int>(rows + 1);
    events_ = scratch.take<Event>(size_t(rows) * width + SPILL);
    column_starts_ = scratch.take<int>(width + 2);
    column_events_ = scratch.take<Event>(size_t(rows) * width);
    starts_[0] = 0;
  }

  void clear() { rows_ = listed_ = 0; }
  const float* row(int r) const { return values_[r]; }

  // Write rows to `next`, then `push` them.
  Matrix next() const { return values_.from(rows_); }
  void push(int rows) {
    const int words = words_, end = rows_ + rows;
    const uint64_t in_last_word = ~uint64_t(0) >> (64 * words - width_);
    const ConstMatrix values = values_;
    uint64_t* to = bits_ + rows_ * words;
    for (int r = rows_, count = starts_[r]; r < end; starts_[++r] = count)
      for (int word = 0; word < words; ++word) {
        uint64_t bits = 0;
        ST_UNROLL for (int i = 0; i < 64; i += LANES) bits |= nonzero(load(values[r] + 64 * word + i)) << i;
        if (word == words - 1) bits &= in_last_word;
        count += __builtin_popcountll(*to++ = bits);
      }
    rows_ = end;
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
    if (is_dense(first, rows, columns, LISTING_COST))
      dense_product(out, start, {values_[first], values_.stride, 1}, {weights.data, weights.stride, PANEL}, rows,
                    width_, columns);
    else
      event_product(out, start, events(first, rows), weights, rows, columns);
  }

  // d_weights += transpose(all rows) d_current
  void add_weight_gradient(Matrix d_weights, ConstMatrix d_current, int columns) {
    if (is_dense(0, rows_, columns, TRANSPOSING_COST))
      dense_product(d_weights, d_weights, {values_.data, 1, values_.stride}, {d_current.data, d_current.stride, PANEL},
                    width_, rows_, columns);
    else
      event_product(d_weights, d_weights, events_by_column(), d_current, width_, columns);
  }
};

}  // namespace
