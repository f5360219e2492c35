// Images with the channels last, so that a register holds one pixel's channels, to and from the order (channel, y, x).
#include "term.h"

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
