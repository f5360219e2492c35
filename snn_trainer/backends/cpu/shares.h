// How a batch is shared between threads.
#include "matrix.h"

// Trials of like length and of one slab, the longest first.
struct Group {
  int size, tiles, slab, trials[GROUP], lengths[GROUP];
};

// One tile's work on a group. A group with no tiles still has one piece, in which its results are cleared.
struct Piece {
  const Group* group;
  int done;  // The group's pieces before this one.
  bool is_last() const { return done + 1 >= group->tiles; }
};

// The shares depend on the lengths alone, never on timing: that keeps sums, and so results, the same in every run.
struct Shares {
  int group_size, workers;
  std::vector<Group> groups;
  std::vector<std::vector<Piece>> pieces;  // For each share. They outnumber the workers, so a quick one can do more.

  // `lengths` count from the first of the steps that are run.
  // With several slabs they are those of whole trials, and a group's `trials` are rows, of which each has `slabs`.
  Shares(const std::vector<int>& lengths, int threads, int largest_group, int tile, int slabs = 1) {
    const int trials = int(lengths.size());
    std::vector<int> order(trials);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return lengths[a] > lengths[b]; });
    const int real = trials - int(std::count(lengths.begin(), lengths.end(), 0));
    group_size = std::clamp((real * slabs + threads - 1) / threads, 1, largest_group);
    pieces.resize(std::clamp((real + group_size - 1) / group_size * slabs, 1, threads + threads / 2));
    workers = std::min(threads, int(pieces.size()));
    groups.reserve((trials + group_size - 1) / group_size * slabs);
    std::vector<int64_t> load(pieces.size());
    for (int slab = 0; slab < slabs; ++slab)
      for (int first = 0; first < trials; first += group_size) {
        const size_t idlest = std::min_element(load.begin(), load.end()) - load.begin();
        Group& group = groups.emplace_back();
        group.size = std::min(group_size, trials - first);
        group.slab = slab;
        for (int row = 0; row < group.size; ++row) {
          group.trials[row] = order[first + row] * slabs + slab;
          load[idlest] += group.lengths[row] = lengths[order[first + row]];
        }
        group.tiles = (group.lengths[0] + tile - 1) / tile;
        for (int done = 0; done < std::max(group.tiles, 1); ++done) pieces[idlest].push_back({&group, done});
      }
  }
};

// Which thread does the next piece of which share. Cores differ in speed: some are small, others busy with other work.
// A share's pieces are done in order, by one thread at a time, so who does them never changes a sum.
class WorkQueue {
  struct Progress {
    int size, next = 0;
    bool is_held = false;
  };
  std::vector<Progress> shares_;
  std::mutex guard_;

 public:
  struct Turn {
    int share = -1, piece = 0;
  };

  explicit WorkQueue(const Shares& shares) {
    for (const auto& pieces : shares.pieces) shares_.push_back({int(pieces.size())});
  }

  // Ends `turn`, and moves it to the free share with the most left to do. False if there is none.
  bool advance(Turn& turn) {
    std::lock_guard<std::mutex> lock(guard_);
    if (turn.share >= 0) shares_[turn.share].is_held = false;
    int chosen = -1;
    for (int i = 0, most = 0; i < int(shares_.size()); ++i) {
      const int left = shares_[i].size - shares_[i].next;
      const int claim = i == turn.share ? 2 * left + 1 : left;  // Another share must be worth a cold cache.
      if (!shares_[i].is_held && left > 0 && claim > most) chosen = i, most = claim;
    }
    if (chosen < 0) return false;
    shares_[chosen].is_held = true;
    turn = {chosen, shares_[chosen].next++};
    return true;
  }
};
