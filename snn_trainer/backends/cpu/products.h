// Matrix products, dense and event-driven. All add their terms in the same order, so which one is chosen never changes
// a network's outputs. They are inlined because handing over their views costs as much as a small product.
#include "matrix.h"
#include "simd.h"

constexpr int vectors_in(int columns) { return (columns + LANES - 1) / LANES; }

// A left factor, which may be transposed: how far apart its rows and its terms lie.
struct Left {
  const float* data;
  ptrdiff_t row, term;
};

template <int ROWS, int VECTORS>
ST_INLINE void dense_block(Matrix out, Left a, ConstMatrix b, int terms) {
  Real sum[ROWS][VECTORS];
  ST_UNROLL for (int r = 0; r < ROWS; ++r)
    ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] = load(out[r] + v * LANES);
  _Pragma("GCC unroll 2") for (int k = 0; k < terms; ++k, a.data += a.term, b.data += b.stride) {
    Real right[VECTORS];
    ST_UNROLL for (int v = 0; v < VECTORS; ++v) right[v] = load(b.data + v * LANES);
    ST_UNROLL for (int r = 0; r < ROWS; ++r) {
      const Real left = splat(a.data[r * a.row]);
      ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] = multiply_add(left, right[v], sum[r][v]);
    }
  }
  ST_UNROLL for (int r = 0; r < ROWS; ++r)
    ST_UNROLL for (int v = 0; v < VECTORS; ++v) store(out[r] + v * LANES, sum[r][v]);
}

// out += a b, for one panel of b.
template <int VECTORS>
ST_INLINE void dense_product(Matrix out, Left a, ConstMatrix b, int rows, int terms) {
  for (int r = 0; r < rows;) {
    const int left = rows - r;
    const Left part{a.data + r * a.row, a.row, a.term};
    if (REGISTERS > 9 * VECTORS && left >= 8) dense_block<8, VECTORS>(out.from(r), part, b, terms), r += 8;
    else if (REGISTERS > 7 * VECTORS && left >= 6 && left != 8)
      dense_block<6, VECTORS>(out.from(r), part, b, terms), r += 6;
    else if (left >= 4) dense_block<4, VECTORS>(out.from(r), part, b, terms), r += 4;
    else if (left >= 2) dense_block<2, VECTORS>(out.from(r), part, b, terms), r += 2;
    else dense_block<1, VECTORS>(out.from(r), part, b, terms), r += 1;
  }
}

template <int MOST, class Body>
ST_INLINE void with_vectors(int vectors, Body body, int column) {
  if (vectors == MOST) body(std::integral_constant<int, MOST>(), column);
  else if constexpr (MOST > 1) with_vectors<MOST - 1>(vectors, body, column);
}

// Calls body(vectors, first column) on panels of columns, of which several rows fit in registers.
template <class Body>
ST_INLINE void for_panels(int columns, Body body) {
  constexpr int MOST = 3;
  for (int left = vectors_in(columns), column = 0; left > 0;) {
    const int vectors = left == 4 ? 2 : std::min(left, MOST);
    with_vectors<MOST>(vectors, body, column);
    left -= vectors;
    column += vectors * LANES;
  }
}

// A matrix's transpose, one panel after another.
class Transposed {
  const float* data_ = nullptr;
  int terms_ = 0;

 public:
  static size_t size(int rows, int columns) { return size_t(vectors_in(rows)) * LANES * columns; }

  Transposed() = default;
  Transposed(float* memory, ConstMatrix from, int rows, int columns) : data_(memory), terms_(columns) {
    for_panels(rows, [&](int vectors, int first) {
      for (int c = 0; c < columns; ++c)
        for (int r = first; r < first + vectors * LANES; ++r) *memory++ = r < rows ? from[r][c] : 0;
    });
  }
  ConstMatrix panel(int vectors, int column) const { return {data_ + ptrdiff_t(column) * terms_, vectors * LANES}; }
};

// A value that is not zero, in one trial's row of a frame.
struct Event {
  uint32_t place;
  float value;
  static uint32_t place_of(int row, int index) { return uint32_t(index) * GROUP + row; }
  ptrdiff_t row() const { return place % GROUP; }
  ptrdiff_t index() const { return place / GROUP; }
};

// Row r has the events from starts[r] to starts[r + 1], in the order of their indices.
struct Events {
  const Event* first;
  const int* starts;
  int rows;
  int size() const { return starts[rows]; }
  const Event* begin() const { return first; }
  const Event* end() const { return first + size(); }
};

// Calls body(vectors, first column) on strips of columns that fit in registers.
template <class Body>
ST_INLINE void for_strips(int columns, Body body) {
  for (int left = vectors_in(columns), column = 0; left > 0;) {
    const int vectors = left > 12 ? 8 : left;
    with_vectors<12>(vectors, body, column);
    left -= vectors;
    column += vectors * LANES;
  }
}

// Keeps the compiler from addressing by base and index, which splits each multiply-add in two on Intel's processors.
template <class T>
ST_INLINE T* in_register(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <int VECTORS>
ST_INLINE void add_scaled(float* to, float value, const float* from) {
  to = in_register(to);
  from = in_register(from);
  ST_UNROLL for (int v = 0; v < VECTORS; ++v)
    store(to + v * LANES, multiply_add(splat(value), load(from + v * LANES), load(to + v * LANES)));
}

// out = start + a b
template <int VECTORS>
ST_INLINE void event_product(Matrix out, ConstMatrix start, Events a, ConstMatrix b) {
  const Event* event = a.first;
  for (int r = 0; r < a.rows; ++r) {
    Real sum[VECTORS];
    ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[v] = load(start[r] + v * LANES);
    for (const Event* end = a.first + a.starts[r + 1]; event != end; ++event) {
      const Real value = splat(event->value);
      const float* row = in_register(b[event->index()]);
      ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[v] = multiply_add(value, load(row + v * LANES), sum[v]);
    }
    ST_UNROLL for (int v = 0; v < VECTORS; ++v) store(out[r] + v * LANES, sum[v]);
  }
}

// out += transpose(a) b. It has no branch at the end of each row, which could not be foreseen.
template <int VECTORS>
ST_INLINE void transposed_event_product(Matrix out, Events a, ConstMatrix b) {
  for (const Event event : a) add_scaled<VECTORS>(out[event.index()], event.value, b[event.row()]);
}
