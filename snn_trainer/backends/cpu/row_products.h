// The forward pass and the weights' gradient of a convolution with unit steps and many channels.
#include "image.h"

// Event-driven products whose sums stay in registers. A source pixel reaches a row of neighbouring target pixels
// through each row of the kernel. With that row's taps in reverse, and a border around the target, their channels lie
// side by side in memory, so they are the columns of one matrix.
class RowProducts {
  static constexpr int WORD = 64;
  // Up to WORD channels of a source pixel, and which of them are not zero.
  struct Active {
    uint64_t bits;
    int32_t source, channel, target;
  };
  // A register of the target's channels at one place of the kernel: where its factors lie, and its row and column.
  struct Tap {
    int32_t plane, row, column;
  };
  const Image from_, to_;
  const int height_, breadth_;  // Of the kernel.
  const ptrdiff_t columns_, pitch_, corner_;  // The last is where the target proper starts within its border.
  std::vector<int32_t> reached_;              // For each source pixel, the first target, in pixels of the border.
  std::vector<int32_t> places_;               // For each target pixel, its own place there.
  std::vector<Tap> taps_;
  std::vector<CacheLine> weights_;            // (kernel row, source channel, columns).

  size_t bordered_size() const { return (from_.height + height_ - 1) * pitch_; }
  ptrdiff_t plane_size() const { return bordered_size() / vectors_in(to_.channels) + LANES; }
  ptrdiff_t row_offset(int kernel_row) const { return (height_ - 1 - kernel_row) * pitch_; }
  ptrdiff_t weight_row(int kernel_row, int reversed_tap, int channel) const {
    return ((kernel_row + 1) * breadth_ - 1 - reversed_tap) * from_.channels + channel;
  }
  static uint64_t nonzero_bits(const float* values, int count) {
    uint64_t bits = 0;
    for (int i = 0; i < std::min(count, WORD); i += LANES) bits |= nonzero(load(values + i)) << i;
    return count < WORD ? bits & ~(~uint64_t(0) << count) : bits;
  }

  // Calls body(count, first) on as few parts as there can be, of nearly one size.
  template <int MOST, class Body>
  static ST_INLINE void for_even_strips(int count, Body body) {
    for (int first = 0, parts = (count + MOST - 1) / MOST; parts > 0; --parts) {
      const int size = (count - first) / parts;
      with_vectors<MOST>(size, body, first);
      first += size;
    }
  }

  template <int VECTORS>
  __attribute__((noinline)) void add_strip(float* out, const float* weights, const float* values, const Active* first,
                                           const Active* end) const {
    const ptrdiff_t columns = columns_;
    for (const Active* pixel = first; pixel != end; ++pixel) {
      Real sum[VECTORS] = {};
      const float *own = values + pixel->source, *rows = weights + pixel->channel * columns;
      for (uint64_t bits = pixel->bits; bits; bits &= bits - 1) {
        const ptrdiff_t channel = __builtin_ctzll(bits);
        const Real value = splat(own[channel]);
        const float* row = in_register(rows + channel * columns);
        ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[v] = multiply_add(value, load(row + v * LANES), sum[v]);
      }
      float* to = out + pixel->target;
      ST_UNROLL for (int v = 0; v < VECTORS; ++v) add_to(to + v * LANES, sum[v]);
    }
  }

  template <int VECTORS>
  __attribute__((noinline)) void add_taps(Matrix d_weights, const Tap* taps, const float* planes, Events events) const {
    const float* factors[VECTORS];
    ST_UNROLL for (int v = 0; v < VECTORS; ++v) factors[v] = in_register(planes + taps[v].plane);
    const Event* event = events.first;
    for (int channel = 0; channel < events.rows; ++channel) {
      Real sum[VECTORS] = {};
      for (const Event* end = events.first + events.starts[channel + 1]; event != end; ++event) {
        const Real value = splat(event->value);
        ST_UNROLL for (int v = 0; v < VECTORS; ++v)
          sum[v] = multiply_add(value, load(factors[v] + event->place), sum[v]);
      }
      ST_UNROLL for (int v = 0; v < VECTORS; ++v) add_to(d_weights[taps[v].row + channel] + taps[v].column, sum[v]);
    }
  }

 public:
  RowProducts(const Image& from, const Image& to, int height, int breadth, int top, int left)
      : from_(from), to_(to), height_(height), breadth_(breadth), columns_(breadth * to.pixel_size()),
        pitch_((from.width + breadth - 1) * to.pixel_size()),
        corner_((height - 1 - top) * pitch_ + (breadth - 1 - left) * to.pixel_size()),
        weights_(height * from.channels * columns_ * sizeof(float) / sizeof(CacheLine) + 1) {
    const int line = from.width + breadth - 1;
    for (int pixel = 0; pixel < from.pixels(); ++pixel)
      reached_.push_back(pixel / from.width * line + pixel % from.width);
    for (int pixel = 0; pixel < to.pixels(); ++pixel)
      places_.push_back(int32_t(corner_ / to.pixel_size()) + pixel / to.width * line + pixel % to.width);
    places_.resize(to.pixels() + LANES, int32_t(plane_size() / LANES - 1));  // No tap reads this one.
    for (int column = 0; column < to.channels; column += LANES)
      for (int y = 0; y < height; ++y)
        for (int x = 0; x < breadth; ++x)
          taps_.push_back({int32_t(column / LANES * plane_size() + ((height - 1 - y) * line + x) * LANES),
                           int32_t(weight_row(y, x, 0)), column});
  }

  // Room for a bordered target, a target, two sources, and what is listed of one.
  size_t scratch_size() const { return bordered_size() + to_.size() + from_.channels + 4 * from_.size() + 4 * WORD; }

  void take_up(ConstMatrix weights) {
    float* to = reinterpret_cast<float*>(weights_.data());
    for (int row = 0; row < height_; ++row)
      for (int channel = 0; channel < from_.channels; ++channel)
        for (int tap = 0; tap < breadth_; ++tap)
          to = std::copy_n(weights[weight_row(row, tap, channel)], to_.pixel_size(), to);
  }

  // Returns the cost.
  int64_t add(float* port, const Frame& frame, int row, float* scratch) const {
    float *bordered = scratch, *target = bordered + bordered_size(), *by_pixel = target + to_.size();
    float* spare = by_pixel + from_.size();
    const ConstMatrix source = from_.by_pixel(by_pixel, frame.dense_row(row, spare));
    Active *const first = reinterpret_cast<Active*>(spare), *end = first;
    int64_t events = 0;
    for (int pixel = 0; pixel < from_.pixels(); ++pixel)
      for (int channel = 0; channel < from_.channels; channel += WORD) {
        const uint64_t bits = nonzero_bits(source[pixel] + channel, from_.channels - channel);
        *end = {bits, int32_t(pixel * source.stride + channel), channel, int32_t(reached_[pixel] * to_.pixel_size())};
        end += bits != 0;
        events += __builtin_popcountll(bits);
      }
    std::fill_n(bordered, bordered_size(), 0.f);
    for (int y = 0; y < height_; ++y)
      for_even_strips<12>(vectors_in(columns_), [&](auto vectors, int first_vector) {
        const int column = first_vector * LANES;
        const float* weights = reinterpret_cast<const float*>(weights_.data()) + y * from_.channels * columns_;
        add_strip<vectors()>(bordered + row_offset(y) + column, weights + column, by_pixel, first, end);
      });
    const ptrdiff_t line = to_.width * to_.pixel_size();
    for (int y = 0; y < to_.height; ++y) std::copy_n(bordered + corner_ + y * pitch_, line, target + y * line);
    std::fill(target + to_.height * line, by_pixel, 0.f);
    to_.add_by_channel(port, {target, to_.pixel_size()});
    return events * height_ * columns_ / LANES;
  }

  // Each register of the target's channels gets a bordered plane of its own, which stays in the nearest cache.
  void add_gradient(Matrix d_weights, const Frame& frame, int row, const float* d_port, float* scratch) const {
    const ptrdiff_t plane = plane_size();
    float *planes = scratch, *spare = planes + vectors_in(to_.channels) * plane;
    std::fill(planes, spare, 0.f);
    to_.for_pixels(d_port, [=, places = places_.data()](int pixel, int first, Real x) {
      store(planes + first / LANES * plane + places[pixel] * LANES, x);
    });

    // The events of each source channel, whose places are offsets into a plane.
    const float* values = frame.dense_row(row, spare);
    Event *const first = reinterpret_cast<Event*>(spare + from_.size()), *event = first;
    int* starts = reinterpret_cast<int*>(first + from_.size());
    starts[0] = 0;
    for (int channel = 0; channel < from_.channels; values += from_.pixels()) {
      for (int word = 0; word < from_.pixels(); word += WORD)
        for (uint64_t bits = nonzero_bits(values + word, from_.pixels() - word); bits; bits &= bits - 1) {
          const int pixel = word + __builtin_ctzll(bits);
          *event++ = {uint32_t(reached_[pixel] * LANES), values[pixel]};
        }
      starts[++channel] = int(event - first);
    }
    for_even_strips<9>(int(taps_.size()), [&](auto vectors, int tap) {
      add_taps<vectors()>(d_weights, taps_.data() + tap, planes, {first, starts, from_.channels});
    });
  }
};
