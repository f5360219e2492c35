// The largest value in each window of an image. Of equal ones the first wins, and NaN beats all.
#ifdef ST_EXPORT
template <int WIDTH, int STEPS>
void Maximum(Target to, Signal<WIDTH, STEPS>& source, int delay, const int32_t* numbers, const float*) {
  const int32_t *image = numbers, *places = image + 3, *window = places + 2, *stride = window + 2;
  for (int32_t i = 0; i < to.width; ++i) {
    const int32_t channel = i / (places[0] * places[1]), row = i / places[1] % places[0], column = i % places[1];
    const float* corner = source.ago(delay) + (channel * image[1] + row * stride[0]) * image[2] + column * stride[1];
    float largest = corner[0];
    for (int32_t down = 0; down < window[0]; ++down)
      for (int32_t across = 0; across < window[1]; ++across) {
        const float x = corner[down * image[2] + across];
        if (x > largest || x != x) largest = x;
      }
    to.values[i] += largest;
  }
}
#else
class Maximum : public Term {
  // Up to LANES windows side by side: the first one's corner in the source, its place in the target, and their number.
  struct Run {
    int corner, target, count;
  };
  std::vector<Run> runs_;
  std::vector<int> taps_;  // From a window's corner to each of its values.
  int step_;               // From one corner to the next.
  bool is_usual_;          // Whether the windows are 2 x 2 and 2 apart, for which the loops are written out.

  // The values of LANES windows at one tap. It reads no further than a register past the last that is wanted.
  static ST_INLINE Real at_tap(const float* first, int count, int step) {
    if (step == 1) return load(first);
    if (step == 2) return even_lanes(load(first), 2 * count > LANES ? load(first + LANES) : Real{});
    Real x{};
    for (int i = 0; i < count; ++i) x[i] = first[i * step];
    return x;
  }

  // Calls body(run, the largest values, their taps).
  template <class Body>
  ST_INLINE void for_runs(const Frame& frame, int row, float* scratch, Body body) const {
    const float* values = frame.dense_row(row, scratch);
    const auto each = [&](const auto& taps, int step) __attribute__((always_inline)) {
      for (const Run run : runs_) {
        Real largest = at_tap(values + run.corner, run.count, step);
        Mask winners{};
        _Pragma("GCC unroll 3") for (size_t tap = 1; tap < std::size(taps); ++tap) {
          const Real x = at_tap(values + run.corner + taps[tap], run.count, step);
          const Mask wins = (x > largest) | (x != x);
          largest = choose(wins, x, largest);
          winners = wins ? Mask{} + taps[tap] : winners;
        }
        body(run, largest, winners);
      }
    };
    if (!is_usual_) return each(taps_, step_);
    const int taps[] = {0, 1, taps_[2], taps_[3]};
    each(taps, 2);
  }

  // One row of the usual windows, a register at a time. The spare lanes add zeros.
  static ST_INLINE void pull_back_pairs(float* to, Real given, Mask winners, int count) {
    const Real left = choose(winners == 0, given, Real{}), right = choose(winners == 1, given, Real{});
    add_to(to, interleave<0>(left, right));
    if (2 * count > LANES) add_to(to + LANES, interleave<LANES / 2>(left, right));
  }

 public:
  Maximum(const Connection& connection, Numbers& numbers) : Term(connection) {
    const int channels = numbers.next(), height = numbers.next(), breadth = numbers.next();
    const int rows = numbers.next(), columns = numbers.next();
    const int window_y = numbers.next(), window_x = numbers.next(), step_y = numbers.next();
    step_ = numbers.next();
    is_usual_ = window_y == 2 && window_x == 2 && step_ == 2;
    for (int tap = 0; tap < window_y * window_x; ++tap) taps_.push_back(tap / window_x * breadth + tap % window_x);
    for (int line = 0; line < channels * rows; ++line)
      for (int x = 0; x < columns; x += LANES) {
        const int y = line / rows * height + line % rows * step_y;
        runs_.push_back({y * breadth + x * step_, line * columns + x, std::min(LANES, columns - x)});
      }
  }

  size_t scratch_size(int) const override { return 2 * (source_width + LANES); }

  int64_t add(Frames port, const Signal& sent, const Steps& steps) const override {
    float* pooled = steps.scratch + source_width + LANES;  // Each run overwrites the spare lanes of the one before.
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        for_runs(sent.at(t - delay), row, steps.scratch, [=](Run run, Real x, Mask) { store(pooled + run.target, x); });
        for (int i = 0; i < width; i += LANES) add_to(port.at(t)[row] + i, load(pooled + i));
      }
    return 0;
  }

  void pull_back(Frames d_sent, Frames d_port, const Steps& steps) const override {
    const int below = is_usual_ ? taps_[2] : 0, step = step_;
    const int last_corner = is_usual_ ? padded(source_width) - below - 2 * LANES : -1;  // Whose registers fit the row.
    for (int t = steps.first; t < steps.end; ++t)
      for (int row = 0; row < steps.alive[t]; ++row) {
        float* out = d_sent.at(t - delay)[row];
        const float* d = d_port.at(t)[row];
        const Frame& frame = steps.signals[source].at(t - delay);
        for_runs(frame, row, steps.scratch, [=](Run run, Real, Mask winners) {
          if (run.corner <= last_corner) {
            const Real given = load_first(run.count, d + run.target);
            pull_back_pairs(out + run.corner, given, winners, run.count);
            pull_back_pairs(out + run.corner + below, given, winners - below, run.count);
            return;
          }
          for (int i = 0; i < run.count; ++i) out[run.corner + i * step + winners[i]] += d[run.target + i];
        });
      }
  }
};
#endif
