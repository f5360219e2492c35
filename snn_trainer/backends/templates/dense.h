// A product by a matrix. A strip of the weights serves all the steps before the next is fetched.
#pragma once
#include "term.h"

namespace {

class Dense : public Term {
  Transposed transposed_;

 public:
  Dense(const Connection& connection, Numbers&) : Term(connection) {}

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    int64_t events = 0, dense_rows = 0;
    for (int t = steps.first; t < steps.end; ++t) {
      const Frame& frame = sent.at(t - delay);
      if (frame.is_dense()) dense_rows += steps.alive[t];
      else events += frame.starts[steps.alive[t]];
    }
    if (events)
      for_strips(width, [&](auto vectors, int column) {
        for (int t = steps.first; t < steps.end; ++t)
          if (const Frame& frame = sent.at(t - delay); !frame.is_dense())
            event_product<vectors()>(port.at(t).from(0, column), frame.events(steps.alive[t]), weights.from(0, column));
      });
    if (dense_rows)
      for (int column = 0; column < width; column += PANEL)
        for (int t = steps.first; t < steps.end; ++t)
          if (const Frame& frame = sent.at(t - delay); frame.is_dense())
            dense_panel(port.at(t).from(0, column), {frame.values.data, frame.values.stride, 1},
                        weights.from(0, column), steps.alive[t], source_width, width - column);
    return (events + int64_t(DENSE_SHARE * dense_rows * source_width)) * vectors_in(width);
  }

  void prepare_pull_back(Scratch& scratch) override {
    transposed_ = Transposed(scratch.take(Transposed::size(source_width, width)), weights, source_width, width);
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    for (int column = 0; column < source_width; column += PANEL)
      for (int t = steps.first; t < steps.end; ++t)
        dense_panel(d_sent.at(t - delay).from(0, column), {d_port.at(t).data, d_port.stride, 1},
                    transposed_.panel(column), steps.alive[t], width, source_width - column);
  }

  void add_gradient(Matrix d_weights, const Signal& sent, Frames d_port, const Steps& steps) const override {
    for_strips(width, [&](auto vectors, int column) {
      for (int t = steps.first; t < steps.end; ++t)
        if (const Frame& frame = sent.at(t - delay); !frame.is_dense())
          transposed_event_product<vectors()>(d_weights.from(0, column), frame.events(steps.alive[t]),
                                              d_port.at(t).from(0, column));
    });
    for (int t = steps.first; t < steps.end; ++t) {
      const ConstMatrix values = sent.at(t - delay).values, d = d_port.at(t);
      if (!values.data) continue;
      // Full dense frames follow each other in memory, and make one product.
      int rows = steps.alive[t];
      while (t + 1 < steps.end && steps.alive[t] == d_port.rows && sent.at(t + 1 - delay).is_dense())
        rows += steps.alive[++t];
      for (int column = 0; column < width; column += PANEL)
        dense_panel(d_weights.from(0, column), {values.data, 1, values.stride}, d.from(0, column), source_width, rows,
                    width - column);
    }
  }
};

}  // namespace
