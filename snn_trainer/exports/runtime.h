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
