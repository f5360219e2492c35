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

// XLA maps a large step's buffers afresh each time, and a page fault costs more than filling the page. So each worker
// has its part of a buffer mapped at once, in huge pages. That changes no value, whoever is writing meanwhile.
inline void map_pages(const void* buffer, size_t bytes, int worker, int workers) {
#if defined(__linux__)
  constexpr int POPULATE_WRITE = 23;   // Older headers lack its name, and older kernels refuse it.
  constexpr uintptr_t PAGE = 2 << 20;  // Whole ones reach into XLA's neighbouring buffers.
  if (bytes < PAGE) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(buffer), first = start / PAGE;
  const uintptr_t pages = (start + bytes - 1) / PAGE - first + 1;
  const auto advise = [](uintptr_t from, uintptr_t to, int advice) {
    if (from < to) madvise(reinterpret_cast<void*>(from), to - from, advice);
  };
  advise(first * PAGE, (first + pages) * PAGE, MADV_HUGEPAGE);
  const uintptr_t from = (first + pages * worker / workers) * PAGE;
  const uintptr_t to = (first + pages * (worker + 1) / workers) * PAGE;
  advise(std::max(from, start / 4096 * 4096), std::min(to, start + bytes), POPULATE_WRITE);
#endif
}
