// A product by a matrix. A strip of the weights serves all the steps before the next is fetched.
#ifdef ST_EXPORT
template <int WIDTH, int STEPS>
void Dense(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t*, const float* matrix) {
  const float* x = source.ago(delay);
  for (int32_t i = 0; i < WIDTH; ++i, matrix += to.width)
    if (x[i] != 0)
      for (int32_t j = 0; j < to.width; ++j) to.values[j] += x[i] * matrix[j];
}
#else
// Registers added to each row of a gradient over a tile, above which it pays to sort the events and store a row once.
constexpr int WORTH_SORTING = 96;

class Dense : public Term {
  Transposed transposed_;

  template <class Body>
  ST_INLINE void for_sparse_frames(const Signal& sent, const Steps& steps, Body body) const {
    for (int t = steps.first; t < steps.end; ++t)
      if (const Frame& frame = sent.at(t - delay); !frame.is_dense()) body(t, frame.events(steps.alive[t]));
  }

  // The tile's events with a row for each sender. An event's index is then its row among the tile's.
  Events by_column(const Signal& sent, int rows, const Steps& steps) const {
    Event* events = new (steps.scratch) Event[size_t(steps.end) * rows * source_width];
    int* starts = new (events + size_t(steps.end) * rows * source_width) int[source_width + 2]{};
    auto each = [&](auto visit) {
      for_sparse_frames(sent, steps, [&](int t, Events frame) {
        for (const Event x : frame) visit(x.index(), Event{Event::place_of(0, t * rows + x.row()), x.value});
      });
    };
    sort_by_key(starts, source_width, each, [&](int place, Event event) { events[place] = event; });
    return {events, starts, source_width};
  }

 public:
  Dense(const Connection& connection, Numbers&) : Term(connection) {}

  size_t scratch_size(int rows) const override { return (2 * size_t(rows) + 1) * source_width + 2; }

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    return add_to_bias(port, nullptr, sent, steps);
  }

  int64_t add_to_bias(Frames port, const float* bias, const Signal& sent, const Steps& steps) const override {
    int64_t events = 0, dense_rows = 0;
    for (int t = steps.first; t < steps.end; ++t) {
      const Frame& frame = sent.at(t - delay);
      if (frame.is_dense() && bias) fill(port, bias, width, steps.only(t));
      if (frame.is_dense()) dense_rows += steps.alive[t];
      else events += frame.starts[steps.alive[t]];
    }
    for_strips(width, [&](auto vectors, int column) {
      for_sparse_frames(sent, steps, [&](int t, Events frame) {
        const Matrix out = port.at(t).from(0, column);
        event_product<vectors()>(out, bias ? ConstMatrix{bias + column, 0} : out, frame, weights.from(0, column));
      });
    });
    if (dense_rows)
      for_panels(width, [&](auto vectors, int column) {
        for (int t = steps.first; t < steps.end; ++t)
          if (const Frame& frame = sent.at(t - delay); frame.is_dense())
            dense_product<vectors()>(port.at(t).from(0, column), {frame.values.data, frame.values.stride, 1},
                                     weights.from(0, column), steps.alive[t], source_width);
      });
    return (events + int64_t(DENSE_SHARE * dense_rows * source_width)) * vectors_in(width);
  }

  void prepare_pull_back(Scratch& scratch) override {
    transposed_ = Transposed(scratch.take(Transposed::size(source_width, width)), weights, source_width, width);
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    for_panels(source_width, [&](auto vectors, int column) {
      for (int t = steps.first; t < steps.end; ++t)
        dense_product<vectors()>(d_sent.at(t - delay).from(0, column), {d_port.at(t).data, d_port.stride, 1},
                                 transposed_.panel(vectors, column), steps.alive[t], width);
    });
  }

  void add_gradient(Matrix d_weights, const Signal& sent, Frames d_port, const Steps& steps) const override {
    int64_t events = 0;
    for_sparse_frames(sent, steps, [&](int, Events frame) { events += frame.size(); });
    if (events * vectors_in(width) > WORTH_SORTING * source_width) {
      const Events columns = by_column(sent, d_port.rows, steps);
      for_strips(width, [&](auto vectors, int column) {
        const Matrix out = d_weights.from(0, column);
        event_product<vectors()>(out, out, columns, d_port.at(0).from(0, column));
      });
    } else {
      for_strips(width, [&](auto vectors, int column) {
        for_sparse_frames(sent, steps, [&](int t, Events frame) {
          transposed_event_product<vectors()>(d_weights.from(0, column), frame, d_port.at(t).from(0, column));
        });
      });
    }
    for (int t = steps.first; t < steps.end; ++t) {
      const ConstMatrix values = sent.at(t - delay).values, d = d_port.at(t);
      if (!values.data) continue;
      // Full dense frames that follow each other in memory make one product.
      int rows = steps.alive[t];
      while (t + 1 < steps.end && steps.alive[t] == d_port.rows && sent.at(t + 1 - delay).values.data == values[rows])
        rows += steps.alive[++t];
      for_panels(width, [&](auto vectors, int column) {
        dense_product<vectors()>(d_weights.from(0, column), {values.data, 1, values.stride}, d.from(0, column),
                                 source_width, rows);
      });
    }
  }
};
#endif
