// What is added into a block's port. Each kind is the twin of a class in circuit/terms, and reads its `numbers()`.
#include "kernel.h"
#include "signal.h"

// The integers that layout.py wrote, in its order.
class Numbers {
  const int32_t* next_;

 public:
  explicit Numbers(const int32_t* first) : next_(first) {}
  int32_t next() { return *next_++; }
  float next_float() {
    float value;
    std::memcpy(&value, next_++, sizeof value);
    return value;
  }
};

// Steps `first` to `end` of a tile.
struct Steps {
  int first, end;
  const int* alive;      // For each step of the tile, how many of the group's trials have not ended.
  int origin;            // The tile's first step, counted from the trials' start.
  const uint32_t* keys;  // Of the group's trials.
  float* scratch;
  int count;              // Of the tile's steps.
  Matrix state;           // A row for each trial. Only a forward pass advances it.
  const Signal* signals;  // All of them.
  Steps only(int t) const { return {t, t + 1, alive, origin, keys, scratch, count, state, signals}; }
};

inline void fill(Frames port, const float* bias, int width, const Steps& steps) {
  for (int t = steps.first; t < steps.end; ++t) {
    const Matrix out = port.at(t);
    const int rows = steps.alive[t];
    for (int i = 0; i < width; i += LANES) {
      const Real value = load(bias + i);
      for (int row = 0; row < rows; ++row) store(out[row] + i, value);
    }
  }
}

// A counting sort. `each(visit)` calls visit(key, item) for every item, the same way twice, and `put(place, item)`
// stores one. `starts` is `keys + 2` zeros, and ends up saying where each key's items start.
template <class Each, class Put>
ST_INLINE void sort_by_key(int* starts, int keys, Each each, Put put) {
  int* next = starts + 1;
  each([&](ptrdiff_t key, auto) { ++next[key + 1]; });
  std::partial_sum(next, next + keys, next);
  each([&](ptrdiff_t key, auto item) { put(next[key]++, item); });
}

// What every term is told.
struct Connection {
  int source, delay;  // The source is a signal's index, or -1.
  int source_width, width;
  bool is_hoisted;  // Worked out for a whole tile at once.
  bool is_trained;
  ptrdiff_t offset;  // Of its weights in the parameters, and of their gradient.
  ConstMatrix weights;
  const int32_t* table;
  int state;                 // An offset into a trial's state, or -1.
  Kernel kernel;             // Of its elementwise function, if it has a state.
  std::vector<int> watched;  // Signals.
};

class Term : public Connection {
 public:
  explicit Term(const Connection& connection) : Connection(connection) {}
  virtual ~Term() = default;
  virtual size_t scratch_size(int /* rows of a tile */) const { return 0; }

  // Called before its first use, and whenever the values of its weights have changed.
  virtual void take_up_weights() {}

  // Returns the cost, in registers of weights fetched, which decides whether the result is worth keeping.
  virtual int64_t add(Frames port, const Signal& sent, const Steps& steps) const = 0;

  // The same, for the first term of a port, which starts from the bias.
  virtual int64_t add_to_bias(Frames port, const float* bias, const Signal& sent, const Steps& steps) const {
    fill(port, bias, width, steps);
    return add(port, sent, steps);
  }

  // For a term with a state, once every block of its stage has taken these steps.
  virtual void advance(const Steps&) const {}

  virtual void prepare_pull_back(Scratch&) {}
  virtual void pull_back(Frames /* d_sent */, Frames /* d_port */, const Steps&) const {}
  virtual void add_gradient(Matrix /* d_weights */, const Signal&, Frames /* d_port */, const Steps&) const {}

  // For e-prop, the neuron that each weight leads to: one a column of `count` rows, unless `count` weights' are listed.
  struct Targets {
    int count;
    const int32_t* listed;
  };
  virtual Targets targets() const { return {source_width, nullptr}; }
};
