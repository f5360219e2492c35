// Which thread does the next piece of which share. Cores differ in speed: some are small, others busy with other work.
// A share's pieces are done in order, by one thread at a time, so who does them never changes a sum.
#pragma once
#include <mutex>
#include <vector>

namespace {

class Rota {
  static constexpr int LOYALTY = 3;  // Pieces by which another share must lag, to be worth a cold cache.
  struct Share {
    int size, next = 0;
    bool held = false;
  };
  std::vector<Share> shares_;
  std::mutex guard_;

 public:
  struct Turn {
    int share = -1, piece = 0;
  };

  template <class Shares>
  explicit Rota(const Shares& shares) {
    for (const auto& pieces : shares) shares_.push_back({int(pieces.size())});
  }

  // Ends `turn`, and moves it to the free share with the most left to do. False if there is none.
  bool advance(Turn& turn) {
    std::lock_guard<std::mutex> lock(guard_);
    if (turn.share >= 0) shares_[turn.share].held = false;
    int chosen = -1;
    for (int i = 0, most = 0; i < int(shares_.size()); ++i) {
      const int left = shares_[i].size - shares_[i].next, claim = left + LOYALTY * (i == turn.share);
      if (!shares_[i].held && left > 0 && claim > most) chosen = i, most = claim;
    }
    if (chosen < 0) return false;
    shares_[chosen].held = true;
    turn = {chosen, shares_[chosen].next++};
    return true;
  }
};

}  // namespace
