// What a block has sent over a tile, and over the steps before it that delays still read. Each step's frame is kept
// as events or as a matrix, whichever is cheaper to multiply.
#include "products.h"
#include "workers.h"

constexpr float DENSE_SHARE = 0.3f;  // Of values that are not zero, above which dense products win.

struct Frame {
  ConstMatrix values;  // Null where the frame is kept as events.
  const Event* first;
  int starts[GROUP + 1];
  int width, rows;

  bool is_dense() const { return values.data; }
  Events events(int alive) const { return {first, starts, alive}; }

  // Calls body(index, value) for what is not zero in a row.
  template <class Body>
  ST_INLINE void for_each(int row, Body body) const {
    if (!is_dense()) {
      for (int e = starts[row]; e < starts[row + 1]; ++e) body(first[e].index(), first[e].value);
      return;
    }
    for (int i = 0; i < width; ++i)
      if (values[row][i] != 0) body(i, values[row][i]);
  }

  void add_to_rows(Matrix out, int alive) const {
    if (!is_dense()) {
      for (const Event event : events(alive)) out[event.row()][event.index()] += event.value;
      return;
    }
    for (int row = 0; row < alive; ++row)
      for (int i = 0; i < width; i += LANES) add_to(out[row] + i, load(values[row] + i));
  }

  // A row's values, which are written to `spare` if they are kept as events.
  const float* dense_row(int row, float* spare) const {
    if (is_dense()) return values[row];
    copy_row(row, spare);
    return spare;
  }

  // Writes `width` floats and no more; zeros for a trial that has ended.
  void copy_row(int row, float* to) const {
    if (row < rows && is_dense()) return copy(to, values[row], width);
    std::fill_n(to, width, 0.f);
    if (row < rows) for_each(row, [=](ptrdiff_t index, float value) { to[index] = value; });
  }
};

class Signal {
  static constexpr int WORD = 64, SPILL = 4;
  int width_, words_, depth_, group_;
  bool is_listed_;
  Frame *frames_, *next_frame_;
  const Frame* shown_;
  Matrix values_, next_values_;
  Event *events_, *next_event_;
  uint64_t* bits_;  // Which of the newest frame's values are not zero.

  int find_events(int rows) {
    const uint64_t in_last_word = ~uint64_t(0) >> (WORD * words_ - width_);
    const ConstMatrix values = next_values_;
    const int words = words_;
    uint64_t* to = bits_;
    int count = 0;
    for (int row = 0; row < rows; ++row)
      for (int word = 0; word < words; ++word) {
        uint64_t bits = 0;
        ST_UNROLL for (int i = 0; i < WORD; i += LANES) bits |= nonzero(load(values[row] + WORD * word + i)) << i;
        if (word == words - 1) bits &= in_last_word;
        count += __builtin_popcountll(*to++ = bits);
      }
    return count;
  }

  // Four at a time, which spares most of the unforeseeable branches. Up to SPILL events past the end are overwritten.
  static ST_INLINE Event* list_word(Event* event, uint64_t bits, const float* values, uint32_t place) {
    Event* const end = event + __builtin_popcountll(bits);
    do {
      ST_UNROLL for (int i = 0; i < SPILL; ++i, bits &= bits - 1) {
        const uint32_t index = __builtin_ctzll(bits | uint64_t(1) << 63);
        *event++ = {place + index * GROUP, values[index]};
      }
    } while (bits);
    return end;
  }

  // Lists a step's spikes a register at a time, and returns false where a channel repeats or the list nearly ends.
  // Up to LANES events past the end are overwritten.
  ST_INLINE bool list_single_spikes(Event*& event, const int32_t*& spike, const int32_t* end, int row, uint32_t base) {
    while (end - spike > LANES) {
      __builtin_prefetch(spike + 8 * LANES);
      const Bits channels = (Bits)load(spike) - base;
      const int count = __builtin_ctz(~below(channels, Bits{} + uint32_t(width_)));
      if (__builtin_ctz(~below(channels, (Bits)load(spike + 1) - base)) < count) return false;
      const Real places = (Real)(channels * GROUP + uint32_t(row));
      const Real halves[] = {interleave<0>(places, splat(1)), interleave<LANES / 2>(places, splat(1))};
      std::memcpy(event, halves, sizeof(halves));
      event += count;
      spike += count;
      if (count < LANES) return true;
    }
    return false;
  }

  Frame& open_frame(int rows) {
    Frame& frame = *next_frame_++;
    frame.values.data = nullptr;
    frame.first = next_event_;
    frame.starts[0] = 0;
    frame.width = width_;
    frame.rows = rows;
    return frame;
  }

 public:
  Signal(Scratch& scratch, int width, int depth, int steps, int group, bool is_listed)
      : width_(width), words_((width + WORD - 1) / WORD), depth_(depth), group_(group), is_listed_(is_listed) {
    const size_t rows = size_t(depth + steps) * group;
    frames_ = scratch.take<Frame>(depth + steps);
    values_ = {scratch.take(rows * padded(width) + WORD), padded(width)};
    events_ = scratch.take<Event>(rows * width + std::max(SPILL, LANES));
    bits_ = scratch.take<uint64_t>(size_t(group) * words_);
  }

  // Starts a tile, with the frames that `save` wrote. Without them, the next frame to push is that of step -depth.
  void restore(const void* saved) {
    shown_ = saved ? static_cast<const Frame*>(saved) : frames_;
    next_frame_ = frames_;
    next_values_ = values_;
    next_event_ = events_;
  }
  bool is_restored() const { return shown_ != frames_; }
  const Frame& at(int step) const { return shown_[depth_ + step]; }

  // In bytes; 0 unless every frame is kept as events.
  size_t saved_size() const {
    if (next_values_.data != values_.data) return 0;
    return (next_frame_ - frames_) * sizeof(Frame) + (next_event_ - events_) * sizeof(Event);
  }

  void save(void* memory) const {
    Frame* to = static_cast<Frame*>(memory);
    Event* events = reinterpret_cast<Event*>(to + (next_frame_ - frames_));
    std::copy(events_, next_event_, events);
    for (const Frame* from = frames_; from != next_frame_; ++from, ++to) {
      *to = *from;
      to->first = events + (from->first - events_);
    }
  }

  // Write rows to `next`, then `push` them. Sparse frames all pass through the same memory, which stays in the cache.
  Matrix next() const { return next_values_; }
  void push(int rows) {
    Frame& frame = open_frame(rows);
    if (!is_listed_ || find_events(rows) > DENSE_SHARE * rows * width_) {
      frame.values = next_values_;
      next_values_ = next_values_.from(group_);
      return;
    }
    const ConstMatrix values = next_values_;
    const uint64_t* bits = bits_;
    const int words = words_;
    Event* event = next_event_;
    for (int row = 0; row < rows; ++row) {
      for (int word = 0; word < words; ++word)
        event = list_word(event, *bits++, values[row] + WORD * word, Event::place_of(row, WORD * word));
      frame.starts[row + 1] = int(event - frame.first);
    }
    next_event_ = event;
  }

  // Push the newest frame again, for its first `rows`. The two share their memory.
  void repeat(int rows) {
    *next_frame_ = next_frame_[-1];
    next_frame_++->rows = rows;
  }

  // Push one step of each trial's spike list, whose positions for that step begin at `base`, and move `next` past it.
  void push_spikes(int rows, const int32_t** next, const int32_t* const* ends, int64_t base) {
    Frame& frame = open_frame(rows);
    const int64_t limit = base + width_;
    Event* event = next_event_;
    for (int row = 0; row < rows; ++row) {
      const int32_t *spike = next[row], *end = ends[row];
      if (!list_single_spikes(event, spike, end, row, uint32_t(base)))
        for (int last = -1; spike != end && *spike < limit; ++spike) {
          const int index = int(*spike - base);
          if (index > last) *event++ = {Event::place_of(row, last = index), 1.f};
          else if (last >= 0) event[-1].value += 1;
        }
      next[row] = spike;
      frame.starts[row + 1] = int(event - frame.first);
    }
    next_event_ = event;
  }
};
