// Matrix products, dense and event-driven. Rows are padded, so whole registers may be read and written.
// Both kinds add their terms in the same order: which one is chosen never changes a result.
#pragma once
#include <algorithm>
#include <type_traits>
#include "simd.h"

namespace {

constexpr int PANEL = 2 * LANES;

template <class T>
struct View {
  T* data;
  ptrdiff_t stride;
  T* operator[](ptrdiff_t row) const { return data + row * stride; }
  View from(ptrdiff_t row, int column = 0) const { return {data + row * stride + column, stride}; }
  operator View<const T>() const { return {data, stride}; }
};
using Matrix = View<float>;
using ConstMatrix = View<const float>;

// A left factor, which may be transposed.
struct Left {
  const float* data;
  ptrdiff_t row, term;
};

// A right factor in panels of PANEL columns, which may lie side by side or be packed one after another.
struct Right {
  const float* data;
  ptrdiff_t term, panel;
};

template <int ROWS, int VECTORS>
inline void dense_block(Matrix out, ConstMatrix start, Left a, ConstMatrix b, int terms) {
  Real sum[ROWS][VECTORS];
  ST_UNROLL for (int r = 0; r < ROWS; ++r)
    ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] = load(start[r] + v * LANES);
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

template <int VECTORS>
inline void dense_panel(Matrix out, ConstMatrix start, Left a, ConstMatrix b, int rows, int terms) {
  for (int r = 0; r < rows;) {
    const int left = rows - r;
    const Left part{a.data + r * a.row, a.row, a.term};
    if (REGISTERS >= 32 && left >= 8) dense_block<8, VECTORS>(out.from(r), start.from(r), part, b, terms), r += 8;
    else if (left >= 6 && left != 8) dense_block<6, VECTORS>(out.from(r), start.from(r), part, b, terms), r += 6;
    else if (left >= 4) dense_block<4, VECTORS>(out.from(r), start.from(r), part, b, terms), r += 4;
    else if (left >= 2) dense_block<2, VECTORS>(out.from(r), start.from(r), part, b, terms), r += 2;
    else dense_block<1, VECTORS>(out.from(r), start.from(r), part, b, terms), r += 1;
  }
}

// out = start + a b
inline void dense_product(Matrix out, ConstMatrix start, Left a, Right b, int rows, int terms, int columns) {
  for (int c = 0; c < columns; c += PANEL, b.data += b.panel) {
    if (columns - c > LANES) dense_panel<2>(out.from(0, c), start.from(0, c), a, {b.data, b.term}, rows, terms);
    else dense_panel<1>(out.from(0, c), start.from(0, c), a, {b.data, b.term}, rows, terms);
  }
}

inline size_t transposed_size(int rows, int columns) { return size_t(rows + PANEL - 1) / PANEL * PANEL * columns; }

inline Right pack_transposed(float* to, ConstMatrix from, int rows, int columns) {
  float* at = to;
  for (int first = 0; first < rows; first += PANEL)
    for (int c = 0; c < columns; ++c)
      for (int r = first; r < first + PANEL; ++r) *at++ = r < rows ? from[r][c] : 0;
  return {to, PANEL, ptrdiff_t(PANEL) * columns};
}

struct Event {
  int32_t index;
  float value;
};

// Row r has the events from starts[r] to starts[r + 1].
struct EventRows {
  const Event* events;
  const int* starts;
};

// Calls body(vectors, first column) on the widest strips of columns that fit in registers.
template <class Body>
ST_INLINE void for_strips(int columns, Body body) {
  int left = (columns + LANES - 1) / LANES, c = 0;
  for (; left >= 8; left -= 8, c += 8 * LANES) body(std::integral_constant<int, 8>(), c);
  if (left >= 4) body(std::integral_constant<int, 4>(), c), left -= 4, c += 4 * LANES;
  if (left == 3) body(std::integral_constant<int, 3>(), c);
  if (left == 2) body(std::integral_constant<int, 2>(), c);
  if (left == 1) body(std::integral_constant<int, 1>(), c);
}

// out = start + a b
inline void event_product(Matrix out, ConstMatrix start, EventRows a, ConstMatrix b, int rows, int columns) {
  for_strips(columns, [=](auto vectors, int c) {
    constexpr int VECTORS = decltype(vectors)::value;
    for (int r = 0; r < rows; ++r) {
      Real sum[VECTORS];
      ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[v] = load(start[r] + c + v * LANES);
      for (const Event *e = a.events + a.starts[r], *end = a.events + a.starts[r + 1]; e != end; ++e) {
        const Real value = splat(e->value);
        const float* row = b[e->index] + c;
        ST_UNROLL for (int v = 0; v < VECTORS; ++v) sum[v] = multiply_add(value, load(row + v * LANES), sum[v]);
      }
      ST_UNROLL for (int v = 0; v < VECTORS; ++v) store(out[r] + c + v * LANES, sum[v]);
    }
  });
}

}  // namespace
