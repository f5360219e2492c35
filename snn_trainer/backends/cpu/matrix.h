// Views of memory. Rows are padded, so whole registers may be read and written; the padding may hold anything.

using std::ptrdiff_t;

// Trials run in groups of up to this many, so that a dense product reuses each weight from a register.
constexpr int GROUP = 8;

// An odd number of cache lines, so that a column of a matrix spreads over all of the cache's sets. As in layout.py.
constexpr int padded(int width) { return 16 * ((width + 15) / 16 | 1); }

template <class T>
struct View {
  T* data;
  ptrdiff_t stride;
  T* operator[](ptrdiff_t row) const { return data + row * stride; }
  View from(ptrdiff_t row, ptrdiff_t column = 0) const { return {data + row * stride + column, stride}; }
  operator View<const T>() const { return {data, stride}; }
};
using Matrix = View<float>;
using ConstMatrix = View<const float>;

// A matrix for each step, with a row for each trial of a group. Steps that agree in the bits of `mask` share memory.
struct Frames {
  float* data;
  ptrdiff_t stride;
  int rows, mask;
  Matrix at(int step) const { return {data + (step & mask) * rows * stride, stride}; }
};
