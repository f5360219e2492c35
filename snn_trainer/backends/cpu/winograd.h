// The gradient to the source of a 3 x 3 convolution with unit steps, which is dense. Winograd's F(2 x 2, 3 x 3) makes a
// square of 4 source pixels from 16 products in place of 36 (Lavin and Gray 2016), and differs only by rounding.
#include "image.h"

class Winograd {
  static constexpr int PLACES = 16;  // Of a transformed square.
  static constexpr int BATCH = 60;   // The squares whose products are made together.
  const Image from_, to_;
  const int across_, squares_, pitch_;  // The last counts the pixels in a row of the bordered target.
  std::vector<int32_t> places_;         // For each target pixel, where it lies within that border.
  std::vector<Transposed> kernels_;     // For each place.

  size_t bordered_size() const { return (size_t(2 * squares_ / across_ + 2) * pitch_ + 1) * to_.pixel_size(); }
  int batch() const { return std::min(BATCH, squares_); }
  // An odd number of cache lines, or the 16 places would share a set of the cache.
  ptrdiff_t plane(const Image& image) const { return padded(int(batch() * image.pixel_size())); }

  // Each transform acts along one axis, on values that lie `step` apart.
  static ST_INLINE void spread_kernel(Real* x, int step) {
    const Real first = x[0], middle = x[step], last = x[2 * step];
    x[step] = (first + middle + last) / 2, x[2 * step] = (first - middle + last) / 2, x[3 * step] = last;
  }
  static ST_INLINE void spread_square(Real* x, int step) {
    const Real a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
    x[0] = a - c, x[step] = b + c, x[2 * step] = c - b, x[3 * step] = b - d;
  }
  static ST_INLINE void fold_square(Real* x, int step) {
    const Real a = x[0], b = x[step], c = x[2 * step], d = x[3 * step];
    x[0] = a + b + c, x[step] = b - c - d;
  }

  void spread(float* planes, const float* bordered, int square) const {
    const ptrdiff_t pixel = to_.pixel_size(), row = pitch_ * pixel, apart = plane(to_);
    const float* corner = bordered + 2 * (square / across_ * row + square % across_ * pixel);
    for (ptrdiff_t channel = 0; channel < pixel; channel += LANES) {
      Real x[PLACES];
      ST_UNROLL for (int i = 0; i < PLACES; ++i) x[i] = load(corner + i / 4 * row + i % 4 * pixel + channel);
      ST_UNROLL for (int i = 0; i < 4; ++i) spread_square(x + i, 4);
      ST_UNROLL for (int i = 0; i < 4; ++i) spread_square(x + 4 * i, 1);
      ST_UNROLL for (int i = 0; i < PLACES; ++i) store(planes + i * apart + channel, x[i]);
    }
  }

  void fold(Matrix image, const float* planes, int square) const {
    const int top = square / across_ * 2, left = square % across_ * 2;
    const ptrdiff_t apart = plane(from_);
    for (ptrdiff_t channel = 0; channel < image.stride; channel += LANES) {
      Real x[PLACES];
      ST_UNROLL for (int i = 0; i < PLACES; ++i) x[i] = load(planes + i * apart + channel);
      ST_UNROLL for (int i = 0; i < 4; ++i) fold_square(x + i, 4);
      ST_UNROLL for (int i = 0; i < 2; ++i) fold_square(x + 4 * i, 1);
      ST_UNROLL for (int i = 0; i < 4; ++i)
        if (const int down = i / 2, right = i % 2; top + down < from_.height && left + right < from_.width)
          store(image[(top + down) * from_.width + left + right] + channel, x[4 * down + right]);
    }
  }

 public:
  Winograd(const Image& from, const Image& to, int top, int left)
      : from_(from), to_(to), across_((from.width + 1) / 2), squares_((from.height + 1) / 2 * across_),
        pitch_(2 * across_ + 2) {
    for (int pixel = 0; pixel < to.pixels(); ++pixel)
      places_.push_back((pixel / to.width + 2 - top) * pitch_ + pixel % to.width + 2 - left);
    places_.resize(to.pixels() + LANES, int32_t(bordered_size() / to.pixel_size() - 1));  // No square reads this one.
  }

  size_t scratch_size() const { return from_.size() + bordered_size() + PLACES * (plane(to_) + plane(from_)); }

  // `weights` has a row for each place of the kernel and source channel.
  void take_up(ConstMatrix weights, Scratch& scratch) {
    const size_t size = Transposed::size(from_.channels, to_.channels);
    const Matrix spread{scratch.take(PLACES * from_.channels * to_.pixel_size()), to_.pixel_size()};
    for (int channel = 0; channel < from_.channels; ++channel)
      for (int column = 0; column < to_.channels; column += LANES) {
        Real x[PLACES] = {};
        for (int i = 0; i < 9; ++i) x[i / 3 * 4 + i % 3] = load(weights[(8 - i) * from_.channels + channel] + column);
        for (int i = 0; i < 3; ++i) spread_kernel(x + i, 4);
        for (int i = 0; i < 4; ++i) spread_kernel(x + 4 * i, 1);
        for (int i = 0; i < PLACES; ++i) store(spread[i * from_.channels + channel] + column, x[i]);
      }
    float* memory = scratch.take(PLACES * size);
    for (int i = 0; i < PLACES; ++i)
      kernels_.emplace_back(memory + i * size, spread.from(i * from_.channels), from_.channels, to_.channels);
  }

  // The gradient of one source image, by pixel, from that of its target.
  ConstMatrix pull_back(const float* d_port, float* scratch) const {
    const Matrix image{scratch, from_.pixel_size()};
    float *bordered = scratch + from_.size(), *factors = bordered + bordered_size();
    float* products = factors + PLACES * plane(to_);
    std::fill(image[from_.pixels()], factors, 0.f);
    to_.for_pixels(d_port, [=, places = places_.data(), size = to_.pixel_size()](int pixel, int first, Real x) {
      store(bordered + places[pixel] * size + first, x);
    });
    for (int first = 0; first < squares_; first += BATCH) {
      const int count = std::min(BATCH, squares_ - first);
      for (int i = 0; i < count; ++i) spread(factors + i * to_.pixel_size(), bordered, first + i);
      for (int place = 0; place < PLACES; ++place) {
        const Matrix out{products + place * plane(from_), image.stride};
        std::fill(out[0], out[count], 0.f);
        for_panels(from_.channels, [&](auto vectors, int column) {
          dense_product<vectors()>(out.from(0, column), {factors + place * plane(to_), to_.pixel_size(), 1},
                                   kernels_[place].panel(vectors, column), count, to_.channels);
        });
      }
      for (int i = 0; i < count; ++i) fold(image, products + i * image.stride, first + i);
    }
    return image;
  }
};
