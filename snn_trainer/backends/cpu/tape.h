// What the forward pass keeps so that the backward pass need not work it out again: events, and costly sums.
//
// The memory is not XLA's, which would map it afresh at every step. There is one tape: a backward pass gets it only if
// no other forward pass came in between, and otherwise replays everything, with the same result.
#include "shares.h"
#include "workers.h"

// One share's part of the tape.
struct Track {
  float *next, *end;
  std::vector<float*> entries;  // For each piece, each port's and then each signal's. Null where nothing was kept.
};

// One tile's entries. Without a track there are none, and no room.
struct Bookmark {
  Track* track;
  size_t first;

  float* find(size_t entry) const { return track ? track->entries[first + entry] : nullptr; }

  float* make_room(size_t entry, size_t floats) const {
    floats = (floats + 15) / 16 * 16;
    if (!track || floats + LANES > size_t(track->end - track->next)) return nullptr;
    return track->entries[first + entry] = std::exchange(track->next, track->next + floats);
  }
};

class Tape {
  static constexpr size_t BUDGET = 24 << 20;  // In floats. Only the pages that are written take up memory.
  static constexpr int32_t NO_TICKET = 0;
  static inline std::mutex guard_;
  static inline std::unique_ptr<CacheLine[]> idle_{new CacheLine[BUDGET / 16]};
  static inline std::vector<Track> recorded_;
  static inline int32_t ticket_ = 1;

  std::unique_ptr<CacheLine[]> memory_;  // Null unless this call has the tape.
  std::vector<Track> tracks_;
  const size_t entries_;

 public:
  explicit Tape(size_t entries_a_tile) : entries_(entries_a_tile) {}
  ~Tape() { put_back(); }

  // Takes the tape, unless another call is using it, and clears it.
  void record(const Shares& shares) {
    std::lock_guard<std::mutex> lock(guard_);
    memory_ = std::move(idle_);
    if (!memory_) return;
    const size_t size = BUDGET / shares.pieces.size() / 16 * 16;
    float* start = reinterpret_cast<float*>(memory_.get());
    for (const auto& pieces : shares.pieces) {
      tracks_.push_back({start, start + size, std::vector<float*>(pieces.size() * entries_)});
      start += size;
    }
  }

  // Takes the tape, if it is as it was put back with this ticket.
  void play(int32_t ticket) {
    std::lock_guard<std::mutex> lock(guard_);
    if (ticket != ticket_ || !idle_) return;
    memory_ = std::move(idle_);
    tracks_ = std::move(recorded_);
  }

  Bookmark at(int share, int piece) { return {memory_ ? &tracks_[share] : nullptr, piece * entries_}; }

  // Returns a new ticket, which voids all earlier ones.
  int32_t put_back() {
    if (!memory_) return NO_TICKET;
    std::lock_guard<std::mutex> lock(guard_);
    idle_ = std::move(memory_);
    recorded_ = std::move(tracks_);
    return ticket_ = ticket_ % INT32_MAX + 1;
  }
};
