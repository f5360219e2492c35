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
ST_INLINE void transpose(Real (&x)[LANES]) {
  ST_UNROLL for (int done = 1; done < LANES; done *= 2) {
    Real y[LANES];
    ST_UNROLL for (int i = 0; i < LANES / 2; ++i) {
      y[2 * i] = interleave<0>(x[i], x[i + LANES / 2]);
      y[2 * i + 1] = interleave<LANES / 2>(x[i], x[i + LANES / 2]);
    }
    ST_UNROLL for (int i = 0; i < LANES; ++i) x[i] = y[i];
  }
}

struct Image {
  int channels, height, width;
  explicit Image(Numbers& numbers) : channels(numbers.next()), height(numbers.next()), width(numbers.next()) {}
  int pixels() const { return height * width; }
  ptrdiff_t pixel_size() const { return vectors_in(channels) * LANES; }
  size_t size() const { return size_t(vectors_in(pixels())) * LANES * pixel_size(); }

  Matrix zeros(float* memory) const {
    std::fill_n(memory, size(), 0.f);
    return {memory, pixel_size()};
  }

  // The zeros after the last pixel are added to whatever follows a channel.
  void add_by_channel(float* to, ConstMatrix by_pixel) const {
    for (int pixel = 0; pixel < pixels(); pixel += LANES)
      for (int first = 0; first < channels; first += LANES) {
        Real x[LANES];
        ST_UNROLL for (int i = 0; i < LANES; ++i) x[i] = load(by_pixel[pixel + i] + first);
        transpose(x);
        ST_UNROLL for (int i = 0; i < LANES; ++i)
          if (first + i < channels) add_to(to + ptrdiff_t(first + i) * pixels() + pixel, x[i]);
      }
  }

  // Calls body(pixel, first channel, a register of its channels), also for the spare pixels after the last.
  template <class Body>
  ST_INLINE void for_pixels(const float* from, Body body) const {
    for (int pixel = 0; pixel < pixels(); pixel += LANES)
      for (int first = 0; first < channels; first += LANES) {
        Real x[LANES];
        ST_UNROLL for (int i = 0; i < LANES; ++i)
          x[i] = first + i < channels ? load(from + ptrdiff_t(first + i) * pixels() + pixel) : Real{};
        transpose(x);
        ST_UNROLL for (int i = 0; i < LANES; ++i) body(pixel + i, first, x[i]);
      }
  }

  ConstMatrix by_pixel(float* memory, const float* from) const {
    const Matrix to{memory, pixel_size()};
    for_pixels(from, [=](int pixel, int first, Real x) { store(to[pixel] + first, x); });
    return to;
  }
};

// A convolution with unit steps, as event-driven products whose sums stay in registers. A source pixel reaches a row of
// neighbouring target pixels through each row of the kernel. With that row's taps in reverse, and a border around the
// target, their channels lie side by side in memory, so they are the columns of one matrix.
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
        ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[v] = multiply_add(value, load(factors[v] + event->place), sum[v]);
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
    for (int pixel = 0; pixel < from.pixels(); ++pixel) reached_.push_back(pixel / from.width * line + pixel % from.width);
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
  }

  void take_up_weights() override {
    if (by_rows_) by_rows_->take_up(weights);
  }

  size_t scratch_size(int) const override {
    return by_rows_ ? by_rows_->scratch_size() : std::max(from_.size(), to_.size());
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
    const size_t size = Transposed::size(from_.channels, to_.channels);
    float* memory = scratch.take(places_ * size);
    for (int place = 0; place < places_; ++place)
      transposed_.emplace_back(memory + place * size, weights.from(place * from_.channels), from_.channels,
                               to_.channels);
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        const Matrix image = from_.zeros(steps.scratch);
        const float* d = d_port.at(t)[row];
        for_panels(from_.channels, [&](auto vectors, int column) {
          for (const Line& line : lines_)
            dense_product<vectors()>({image[line.source] + column, step_ * image.stride},
                                     {d + line.target, 1, to_.pixels()}, transposed_[line.place].panel(vectors, column),
                                     line.count, to_.channels);
        });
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
