// A convolution, driven by its source's events. It works on images with the channels last, so that a register holds
// one pixel's channels, and turns them to and from the signals' order of (channel, y, x).
#ifdef ST_EXPORT
// The place along one axis that a source at `at` reaches through the kernel's `tap`, or -1.
inline int32_t reached(int32_t at, int32_t tap, int32_t size, int32_t stride, int32_t padding, int32_t dilation) {
  const int32_t place = at + padding - tap * dilation;
  return place >= 0 && place % stride == 0 && place / stride < size ? place / stride : -1;
}

template <int WIDTH, int STEPS>
void Convolution(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t* numbers, const float* matrix) {
  const int32_t *from = numbers, *image = from + 3;  // Each is (channels, height, width).
  const int32_t *kernel = image + 3, *stride = kernel + 2, *padding = stride + 2, *dilation = padding + 2;
  const float* x = source.ago(delay);
  for (int32_t i = 0; i < WIDTH; ++i) {
    if (x[i] == 0) continue;
    const int32_t channel = i / (from[1] * from[2]);
    for (int32_t down = 0; down < kernel[0]; ++down) {
      const int32_t row = reached(i / from[2] % from[1], down, image[1], stride[0], padding[0], dilation[0]);
      for (int32_t across = 0; row >= 0 && across < kernel[1]; ++across) {
        const int32_t column = reached(i % from[2], across, image[2], stride[1], padding[1], dilation[1]);
        const float* weights = matrix + ((down * kernel[1] + across) * from[0] + channel) * image[0];
        for (int32_t j = 0; column >= 0 && j < image[0]; ++j)
          to.values[(j * image[1] + row) * image[2] + column] += x[i] * weights[j];
      }
    }
  }
}
#else
#include "row_products.h"
#include "winograd.h"

class Convolution : public Term {
  // For one place in the kernel, `count` target pixels side by side, and the source pixel that the first one reads.
  struct Line {
    int place, source, target, count;
  };
  // Where events go: offsets into the weights and into the target image.
  struct Taps {
    static constexpr int BATCH = 256;
    int32_t weights[BATCH + LANES], targets[BATCH + LANES];
    float values[BATCH + LANES];
  };
  const Image from_, to_;
  int places_, step_;
  std::vector<Line> lines_;
  std::vector<int32_t> tap_weights_, tap_targets_;  // For the source's first channel.
  std::vector<int> first_taps_;                     // For each source pixel.
  std::vector<Transposed> transposed_;              // For each place.
  std::unique_ptr<RowProducts> by_rows_;            // Null where the taps are listed.
  std::unique_ptr<Winograd> winograd_;              // Null where it does not apply, or does not pay.

  void list_taps() {
    first_taps_.assign(from_.pixels() + 2, 0);
    tap_weights_.resize(lines_.size() * to_.width + LANES);
    tap_targets_.resize(tap_weights_.size());
    auto each = [&](auto visit) {
      for (const Line& line : lines_)
        for (int i = 0; i < line.count; ++i) visit(line.source + i * step_, std::pair(line.place, line.target + i));
    };
    sort_by_key(first_taps_.data(), from_.pixels(), each, [&](int tap, std::pair<int, int> place_and_target) {
      tap_weights_[tap] = int(place_and_target.first * from_.channels * weights.stride);
      tap_targets_[tap] = int(place_and_target.second * to_.pixel_size());
    });
  }

  // Calls body(vectors, offset into the weights, offset into the target image, value), and returns the cost.
  // The taps are listed first, a register at a time: a loop over each event's own would end unforeseeably.
  template <class Body>
  ST_INLINE int64_t for_taps(const Frame& frame, int row, Body body) const {
    Taps taps;
    int64_t count = 0;
    auto flush = [&](int size) __attribute__((noinline)) {
      for_strips(to_.channels, [&](auto vectors, int column) {
        for (int i = 0; i < size; ++i)
          body(vectors, taps.weights[i] + column, taps.targets[i] + column, taps.values[i]);
      });
      count += size;
    };
    const uint32_t pixels = from_.pixels();
    const uint64_t reciprocal = (uint64_t(1) << 63) / pixels + 1;  // Divides any 32-bit number exactly.
    const int32_t stride = int32_t(weights.stride), *tap_weights = tap_weights_.data(), *targets = tap_targets_.data();
    const int* first_taps = first_taps_.data();
    int size = 0;
    frame.for_each(row, [&](uint32_t index, float value) {
      const int32_t channel = int32_t(__uint128_t(reciprocal) * index >> 63), pixel = index - channel * pixels;
      for (int tap = first_taps[pixel], end = first_taps[pixel + 1]; tap < end; tap += LANES) {
        store(taps.weights + size, load(tap_weights + tap) + channel * stride);
        store(taps.targets + size, load(targets + tap));
        store(taps.values + size, splat(value));
        size += std::min(LANES, end - tap);
        if (size > Taps::BATCH) flush(std::exchange(size, 0));
      }
    });
    flush(size);
    return count * vectors_in(to_.channels);
  }

  // The gradient of one source image, by pixel, from that of its target.
  ConstMatrix pulled_back(const float* d, float* scratch) const {
    const Matrix image = from_.zeros(scratch);
    for_panels(from_.channels, [&](auto vectors, int column) {
      for (const Line& line : lines_)
        dense_product<vectors()>({image[line.source] + column, step_ * image.stride},
                                 {d + line.target, 1, to_.pixels()}, transposed_[line.place].panel(vectors, column),
                                 line.count, to_.channels);
    });
    return image;
  }

  static bool is_silent(const Frame& frame, int row) {
    return !frame.is_dense() && frame.starts[row] == frame.starts[row + 1];
  }

 public:
  Convolution(const Connection& connection, Numbers& numbers) : Term(connection), from_(numbers), to_(numbers) {
    const int height = numbers.next(), breadth = numbers.next(), step_y = numbers.next();
    step_ = numbers.next();
    places_ = height * breadth;
    const int top = numbers.next(), left = numbers.next(), dilation_y = numbers.next(), dilation_x = numbers.next();
    for (int y = 0; y < to_.height; ++y)
      for (int place = 0; place < places_; ++place) {
        const int source_y = y * step_y + place / breadth * dilation_y - top;
        const int shift = place % breadth * dilation_x - left;
        int x = 0, end = to_.width;
        while (x < end && x * step_ + shift < 0) ++x;
        while (x < end && (end - 1) * step_ + shift >= from_.width) --end;
        if (source_y >= 0 && source_y < from_.height && x < end)
          lines_.push_back({place, source_y * from_.width + x * step_ + shift, y * to_.width + x, end - x});
      }
    if (numbers.next()) list_taps();
    else by_rows_ = std::make_unique<RowProducts>(from_, to_, height, breadth, top, left);
    if (by_rows_ && height == 3 && breadth == 3 && std::min({from_.height, from_.width, to_.channels / 2}) >= 4)
      winograd_ = std::make_unique<Winograd>(from_, to_, top, left);
  }

  void take_up_weights() override {
    if (by_rows_) by_rows_->take_up(weights);
  }

  size_t scratch_size(int) const override {
    return std::max({from_.size(), to_.size(), by_rows_ ? by_rows_->scratch_size() : 0,
                     winograd_ ? winograd_->scratch_size() : 0});
  }

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    int64_t cost = 0;
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        if (is_silent(sent.at(t - delay), row)) continue;
        if (by_rows_) {
          cost += by_rows_->add(port.at(t)[row], sent.at(t - delay), row, steps.scratch) + 4 * vectors_in(width);
          continue;
        }
        const Matrix image = to_.zeros(steps.scratch);
        cost += for_taps(sent.at(t - delay), row, [=, w = weights.data](auto vectors, auto at, auto to, float value) {
          add_scaled<vectors()>(image.data + to, value, w + at);
        });
        to_.add_by_channel(port.at(t)[row], image);
        cost += 4 * vectors_in(width);
      }
    return cost;
  }

  void prepare_pull_back(Scratch& scratch) override {
    if (winograd_) return winograd_->take_up(weights, scratch);
    const size_t size = Transposed::size(from_.channels, to_.channels);
    float* memory = scratch.take(places_ * size);
    for (int place = 0; place < places_; ++place)
      transposed_.emplace_back(memory + place * size, weights.from(place * from_.channels), from_.channels,
                               to_.channels);
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        const float* d = d_port.at(t)[row];
        const ConstMatrix image = winograd_ ? winograd_->pull_back(d, steps.scratch) : pulled_back(d, steps.scratch);
        from_.add_by_channel(d_sent.at(t - delay)[row], image);
      }
  }

  void add_gradient(Matrix d_weights, const Signal& sent, Frames d_port, const Steps& steps) const override {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        if (is_silent(sent.at(t - delay), row)) continue;
        if (by_rows_) {
          by_rows_->add_gradient(d_weights, sent.at(t - delay), row, d_port.at(t)[row], steps.scratch);
          continue;
        }
        const float* d = to_.by_pixel(steps.scratch, d_port.at(t)[row]).data;
        for_taps(sent.at(t - delay), row, [=](auto vectors, auto at, auto from, float value) {
          add_scaled<vectors()>(d_weights.data + at, value, d + from);
        });
      }
  }
};
#endif
