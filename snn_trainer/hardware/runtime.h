#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define ST_INLINE inline

// A cell's code has one line for each operation of its Python, and not every result is read.
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#endif

namespace {

// What the cells are written in.
typedef float Real;
typedef bool Mask;
inline Real splat(float x) { return x; }
inline Real choose(Mask which, Real yes, Real no) { return which ? yes : no; }
inline Mask negate(Mask x) { return !x; }
inline Real multiply_add(Real a, Real b, Real c) { return a * b + c; }

// A signal's values at this step and at the STEPS - 1 before it, in a ring.
template <int WIDTH, int STEPS>
struct Signal {
  float rows[STEPS][WIDTH];
  int32_t newest;

  void advance() { newest = (newest + 1) % STEPS; }
  float* ago(int steps) { return rows[(newest + STEPS - steps) % STEPS]; }
};

struct Moment {
  uint32_t step, key;
};

// Where a term adds its result.
struct Target {
  float* values;
  int32_t width;
};

// The terms that read a signal. Zeros are skipped, so the time that a step takes follows the number of spikes.

template <int WIDTH, int STEPS>
void Dense(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t*, const float* matrix) {
  const float* x = source.ago(delay);
  for (int32_t i = 0; i < WIDTH; ++i, matrix += to.width)
    if (x[i] != 0)
      for (int32_t j = 0; j < to.width; ++j) to.values[j] += x[i] * matrix[j];
}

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

template <int WIDTH, int STEPS>
void Route(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t* numbers, const float*) {
  const float* x = source.ago(delay);
  const int32_t* run = numbers + 1;  // Each is (from, to, count).
  for (int32_t left = numbers[0]; left > 0; --left, run += 3)
    for (int32_t i = 0; i < run[2]; ++i) to.values[run[1] + i] += x[run[0] + i];
}

template <int WIDTH, int STEPS>
void Filter(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t* numbers, const float* kernel) {
  for (int32_t tap = 0; tap < numbers[0]; ++tap, kernel += WIDTH) {
    const float* x = source.ago(delay + tap);
    for (int32_t i = 0; i < WIDTH; ++i) to.values[i] += kernel[i] * x[i];
  }
}

// The terms that read none. A random draw is a hash of the key, the stream, the step and the neuron.

inline uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

inline uint32_t draw(Moment now, uint32_t stream, uint32_t neuron) {
  const uint32_t golden = 0x9E3779B9u;
  return mix(mix(now.key ^ mix(now.step * golden + stream)) + neuron * golden);
}

const float LEVELS = 16777216;

inline void Uniform(Target to, Moment now, const int32_t* numbers) {
  for (int32_t i = 0; i < to.width; ++i) to.values[i] += (draw(now, numbers[0], i) >> 8) / LEVELS;
}

inline void Normal(Target to, Moment now, const int32_t* numbers) {
  float deviation;
  memcpy(&deviation, numbers + 1, sizeof deviation);
  for (int32_t i = 0; i < to.width; ++i) {
    const uint32_t bits = draw(now, numbers[0], i);
    const float radius = ((bits >> 8) + 1) / LEVELS;
    const float angle = ((mix(bits) >> 8) + 1) / LEVELS;
    to.values[i] += deviation * sqrtf(-2 * logf(radius)) * sinf(3.14159265f * (angle - 0.5f));
  }
}

inline void Clock(Target to, Moment now, const int32_t*) {
  for (int32_t i = 0; i < to.width; ++i) to.values[i] += now.step;
}

// Steps each neuron in turn. The arrays hold one neuron's constants or states after another's, but one port after
// another. Those of a neuron have a spare place, because C++ has no empty arrays.
template <class Cell>
void step_neurons(int32_t width, const float* constants, float* states, const float* ports, float* const* signals) {
  for (int32_t i = 0; i < width; ++i) {
    Real in[Cell::PORTS + 1], out[Cell::OUTPUTS + 1];
    for (int port = 0; port < Cell::PORTS; ++port) in[port] = ports[port * width + i];
    Cell::forward(constants + i * Cell::CONSTANTS, states + i * Cell::STATES, in, out);
    for (int output = 0; output < Cell::OUTPUTS; ++output) signals[output][i] = out[output];
  }
}

}  // namespace
