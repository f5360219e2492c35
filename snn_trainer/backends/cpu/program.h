// A circuit and its plan, read from the numbers that layout.py wrote.
#include "kernel.h"
#include "term.h"

#include "generated.h"  // The header of each kind of term, and ST_TERMS, which lists their classes.

// Blocks' libraries, by the hash of their source. An address in a compiled program would keep XLA from caching it.
class Kernels {
  static inline std::mutex guard_;
  static inline std::map<int64_t, Kernel> all_;

 public:
  static void add(int64_t hash, Kernel kernel) {
    std::lock_guard<std::mutex> lock(guard_);
    all_[hash] = kernel;
  }
  static Kernel find(int64_t hash) {
    std::lock_guard<std::mutex> lock(guard_);
    if (!all_.count(hash)) throw std::runtime_error("A block's kernel has not been loaded in this process.");
    return all_[hash];
  }
};

template <class... Kinds>
std::unique_ptr<Term> make_term(int kind, const Connection& connection, Numbers& numbers) {
  std::unique_ptr<Term> term;
  ((kind-- == 0 ? void(term = std::make_unique<Kinds>(connection, numbers)) : void()), ...);
  return term;
}

struct Wire {
  int width, depth;
  bool is_listed;  // Whether a product reads it, so that its events are worth finding.
  bool is_local;   // Whether all its readers step together with its sender.
  int line, count;  // Offsets into a trial's state, or -1.
  int kept;         // Which of the (steps, trials, width) results it is, or -1.
};

struct Port {
  int index;  // Among all of the program's.
  bool is_hoisted = false;
  std::vector<std::unique_ptr<Term>> terms;
};

struct Block {
  int index, width, states, first_output, outputs;
  Kernel kernel;
  int state;                    // An offset into a trial's state.
  ptrdiff_t biases, constants;  // Offsets into the parameters.
  std::vector<char> is_trained;  // For each constant.
  bool neurons_differ;
  bool is_replayed;  // Not if it only passes its ports on, to the results alone.
  std::vector<const Term*> stateful;
  std::vector<Port> ports;
};

using Stage = std::vector<Block>;

struct Program {
  static constexpr int INPUT = 0;
  static constexpr int WIDE = 512;  // The constants of fewer neurons stay in the nearest cache anyway.
  int threads, steps, tile, group;
  int slabs;  // Each has its own parameters, and trial i is of slab i % slabs. See slabs.py.
  int blocks = 0, ports = 0;
  size_t scratch_size = 0;
  const float* parameters;
  const int32_t* tables;
  std::vector<Wire> wires;
  std::vector<Stage> stages;

  Program(Numbers numbers, const float* parameters, const int32_t* tables)
      : threads(numbers.next()), steps(numbers.next()), tile(numbers.next()), group(numbers.next()),
        slabs(numbers.next()), parameters(parameters), tables(tables), wires(numbers.next()) {
    for (Wire& wire : wires)
      wire = {numbers.next(), numbers.next(), bool(numbers.next()), bool(numbers.next()),
              numbers.next(), numbers.next(), numbers.next()};
    stages.resize(numbers.next());
    for (Stage& stage : stages) {
      stage.resize(numbers.next());
      for (Block& block : stage) read_block(block, numbers);
    }
    take_up_parameters();
  }

  // To be called whenever the parameters have changed.
  void take_up_parameters() {
    for_terms([](Term& term) { term.take_up_weights(); });
    for (Stage& stage : stages)
      for (Block& block : stage) {
        block.neurons_differ = block.width < WIDE;
        for (size_t c = 0; c < block.is_trained.size() && !block.neurons_differ; ++c) {
          const float* values = parameters + block.constants + c * padded(block.width);
          block.neurons_differ = std::memcmp(values, values + 1, (block.width - 1) * sizeof(float));
        }
      }
  }

  // The floats of a trial's state with its counts, given those without.
  ptrdiff_t state_size(ptrdiff_t carried) const {
    for (const Wire& wire : wires) carried += wire.count < 0 ? 0 : padded(wire.width);
    return carried;
  }

  template <class Body>
  void for_terms(Body body) const {
    for (const Stage& stage : stages)
      for (const Block& block : stage)
        for (const Port& port : block.ports)
          for (const auto& term : port.terms) body(*term);
  }

 private:
  static Kernel read_kernel(Numbers& numbers) {
    const int64_t high = numbers.next();
    return Kernels::find(high << 31 | numbers.next());
  }

  void read_block(Block& block, Numbers& numbers) {
    block.index = blocks++;
    block.kernel = read_kernel(numbers);
    for (int* field : {&block.width, &block.states, &block.first_output, &block.outputs, &block.state})
      *field = numbers.next();
    block.is_replayed = numbers.next();
    block.biases = numbers.next();
    block.constants = numbers.next();
    block.is_trained.resize(numbers.next());
    for (char& is_trained : block.is_trained) is_trained = numbers.next();
    block.ports.resize(numbers.next());
    for (Port& port : block.ports) {
      port.index = ports++;
      port.terms.resize(numbers.next());
      for (auto& term : port.terms) {
        term = read_term(block.width, numbers);
        if (term->state >= 0) block.stateful.push_back(term.get());
        port.is_hoisted |= term->is_hoisted;
        scratch_size = std::max(scratch_size, term->scratch_size(tile * group));
      }
    }
  }

  std::unique_ptr<Term> read_term(int width, Numbers& numbers) const {
    const int kind = numbers.next();
    Connection connection{};
    connection.source = numbers.next();
    connection.delay = numbers.next();
    connection.source_width = connection.source < 0 ? 0 : wires[connection.source].width;
    connection.width = width;
    connection.is_hoisted = numbers.next();
    connection.is_trained = numbers.next();
    connection.offset = numbers.next();
    connection.weights = {parameters + connection.offset, numbers.next()};
    connection.table = tables + numbers.next();
    connection.state = numbers.next();
    if (connection.state >= 0) {
      connection.kernel = read_kernel(numbers);
      connection.watched.resize(numbers.next());
      for (int& signal : connection.watched) signal = numbers.next();
    }
    return make_term<ST_TERMS>(kind, connection, numbers);
  }
};
