// Threads, and scratch memory that outlives a call: mapping fresh pages each step costs as much as the arithmetic.
#include "simd.h"

struct alignas(64) CacheLine {
  char bytes[64];
};

// Hands out uninitialised, aligned blocks. A later call that asks in the same order gets the same pages.
class Scratch {
  struct Block {
    std::unique_ptr<CacheLine[]> lines;
    size_t size = 0;
  };
  using Blocks = std::vector<Block>;
  static inline std::mutex guard_;
  static inline std::vector<Blocks> idle_;
  Blocks blocks_;
  size_t used_ = 0;

 public:
  Scratch() {
    std::lock_guard<std::mutex> lock(guard_);
    if (idle_.empty()) return;
    blocks_ = std::move(idle_.back());
    idle_.pop_back();
  }
  ~Scratch() {
    std::lock_guard<std::mutex> lock(guard_);
    idle_.push_back(std::move(blocks_));
  }

  template <class T = float>
  T* take(size_t count) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    const size_t size = count * sizeof(T) / sizeof(CacheLine) + 2;  // A register may reach past the end.
    if (block.size < size) block.lines.reset(new CacheLine[size]), block.size = size;
    return reinterpret_cast<T*>(block.lines.get());
  }

  float* zeros(size_t count) { return static_cast<float*>(std::memset(take(count), 0, count * sizeof(float))); }
};

template <class Job>
void in_parallel(int workers, Job job) {
  std::vector<std::exception_ptr> failures(workers);
  auto guarded = [&](int worker) {
    [[maybe_unused]] FlushDenormals flush;
    try {
      job(worker);
    } catch (...) {
      failures[worker] = std::current_exception();
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(workers);
  for (int worker = 1; worker < workers; ++worker) {
    try {
      threads.emplace_back(guarded, worker);
    } catch (const std::exception&) {  // No thread is to be had.
      guarded(worker);
    }
  }
  guarded(0);
  for (auto& thread : threads) thread.join();
  for (auto& failure : failures)
    if (failure) std::rethrow_exception(failure);
}
