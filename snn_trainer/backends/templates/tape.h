// The sums of costly ports, kept from the forward pass so that the backward pass need not work them out again.
//
// The memory is not XLA's, which would map it afresh at every step. There is one tape: a backward pass gets it only if
// no other forward pass came in between, and otherwise replays everything, with the same result.
#pragma once
#include "shares.h"
#include "workers.h"

namespace {

class Tape {
 public:
  static constexpr size_t BUDGET = 24 << 20;  // In floats. Only the pages that are written take up memory.

  // One share's part.
  class Track {
    friend class Tape;
    float *next_, *end_;
    int ports_;
    std::vector<float*> sums_;  // For each piece and port, or null.

   public:
    float* find(int piece, int port) const { return sums_[size_t(piece) * ports_ + port]; }
    float* make_room(int piece, int port, size_t size) {
      if (next_ + size + LANES > end_) return nullptr;
      return sums_[size_t(piece) * ports_ + port] = std::exchange(next_, next_ + size);
    }
  };
  std::vector<Track> tracks;

  // Null if another call is using the tape.
  static std::unique_ptr<Tape> start(const Shares& shares, int ports) {
    std::unique_ptr<Tape> tape = take(ANY);
    if (!tape) return tape;
    const size_t size = BUDGET / shares.pieces.size() / 16 * 16;
    tape->tracks.resize(shares.pieces.size());
    for (size_t i = 0; i < shares.pieces.size(); ++i) {
      Track& track = tape->tracks[i];
      track.next_ = reinterpret_cast<float*>(tape->memory_.get()) + i * size;
      track.end_ = track.next_ + size;
      track.ports_ = ports;
      track.sums_.assign(shares.pieces[i].size() * ports, nullptr);
    }
    return tape;
  }

  // Null unless the tape is as it was put back with this ticket.
  static std::unique_ptr<Tape> take(int32_t ticket) {
    std::lock_guard<std::mutex> lock(guard_);
    if (!exists_ && ticket == ANY) return exists_ = true, std::make_unique<Tape>();
    return ticket == ANY || ticket == ticket_ ? std::move(idle_) : nullptr;
  }

  // Returns a new ticket, which voids all earlier ones.
  static int32_t put_back(std::unique_ptr<Tape> tape) {
    if (!tape) return NONE;
    std::lock_guard<std::mutex> lock(guard_);
    idle_ = std::move(tape);
    return ticket_ = ticket_ % INT32_MAX + 1;
  }

 private:
  static constexpr int32_t ANY = -1, NONE = 0;
  static inline std::mutex guard_;
  static inline bool exists_ = false;
  static inline int32_t ticket_ = 1;
  static inline std::unique_ptr<Tape> idle_;
  std::unique_ptr<CacheLine[]> memory_{new CacheLine[BUDGET / 16]};
};

}  // namespace
