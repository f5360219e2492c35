// What the runtime and a block's own library agree on: one step of `rows` trials and `width` neurons.
#include "matrix.h"

// Rows of ports and outputs, and a trial's several states, lie padded(width) apart. So do constants and biases.
struct ForwardCall {
  int width, rows;
  const float* constants;
  float* const* ports;
  ConstMatrix state;
  Matrix next_state;
  float* const* outputs;  // Null where they are known already.
  bool neurons_differ;    // In their constants. If not, the first neurons' are read for all, and stay in the cache.
};

struct BackwardCall {
  int width, rows;
  const float* constants;
  float* const* ports;  // Replaced by their gradients.
  ConstMatrix state;    // Before the step.
  Matrix d_state;
  float* const* d_outputs;       // Left as zeros.
  const float* const* d_counts;  // Each null, or with rows as far apart as d_state's.
  float* d_biases;
  float* d_constants;
  const char* is_trained;  // For each constant.
};

// For e-prop: one trial's step backward, from several slopes at once. Matrices have a row for each of these passes.
struct PassesCall {
  int width, passes;
  const float* constants;
  const float* const* ports;
  const float* state;             // Before the step.
  const float* const* d_outputs;  // Of the first pass. The others have none.
  Matrix d_state;
  const Matrix* d_ports;
  Matrix d_own;  // Added to. The biases', and then the constants'.
  const char* is_trained;
};

struct Kernel {
  void (*forward)(const void* forward_call);
  void (*backward)(const void* backward_call);
  void (*passes)(const void* passes_call);
};
