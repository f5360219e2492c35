// As much of CUDA as the kernels use, on a CPU. Each thread of a block is a fibre; blocks run one after another.
//
// A warp runs as far as it can before the next one starts, so a missing barrier gives stale values, and different
// ones when `shim::reversed` turns the order round.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)

namespace {

struct dim3 {
  unsigned x;
  dim3(size_t x = 0) : x(x) {}
} threadIdx, blockIdx;

using cudaStream_t = void*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
const char* cudaGetErrorString(cudaError_t error) { return error; }
const char* cudaGetErrorName(cudaError_t) { return "host shim"; }

namespace shim {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK = 1 << 16;
enum Place { READY, AT_BALLOT, AT_BARRIER, DONE };

struct Fibre {
  ucontext_t context;
  Place place;
  unsigned ballot;
  std::unique_ptr<char[]> stack{new char[STACK]};
};

bool reversed = false;
Fibre fibres[MOST_THREADS];
ucontext_t scheduler;
std::function<void()> kernel;

void wait(Place place) {
  fibres[threadIdx.x].place = place;
  swapcontext(&fibres[threadIdx.x].context, &scheduler);
}

int in_turn(int i, int count) { return reversed ? count - 1 - i : i; }
int count(int first, int threads, Place place) {
  return std::count_if(fibres + first, fibres + first + threads, [&](const Fibre& f) { return f.place == place; });
}

cudaError_t run_warp(int first) {
  for (;;) {
    for (int i = 0; i < WARP; ++i) {
      threadIdx.x = first + in_turn(i, WARP);
      if (fibres[threadIdx.x].place == READY) swapcontext(&scheduler, &fibres[threadIdx.x].context);
    }
    const int voters = count(first, WARP, AT_BALLOT);
    if (voters < WARP) return voters ? "only part of a warp reached a ballot" : cudaSuccess;
    unsigned word = 0;
    for (int i = 0; i < WARP; ++i) word |= fibres[first + i].ballot << i;
    for (int i = 0; i < WARP; ++i) fibres[first + i].ballot = word, fibres[first + i].place = READY;
  }
}

cudaError_t run_block(int threads) {
  for (int i = 0; i < threads; ++i) {
    getcontext(&fibres[i].context);
    fibres[i].context.uc_stack = {fibres[i].stack.get(), 0, STACK};
    makecontext(&fibres[i].context, [] { kernel(), wait(DONE); }, 0);
  }
  for (;;) {
    for (int i = 0; i < threads; ++i) fibres[i].place = READY;
    for (int i = 0; i < threads / WARP; ++i) {
      if (const cudaError_t error = run_warp(WARP * in_turn(i, threads / WARP))) return error;
    }
    const int waiting = count(0, threads, AT_BARRIER);
    if (waiting < threads) return waiting ? "only part of a block reached a barrier" : cudaSuccess;
  }
}

}  // namespace shim

void __syncthreads() { shim::wait(shim::AT_BARRIER); }
int __ffs(unsigned x) { return __builtin_ffs(x); }
float __ldg(const float* from) { return *from; }

unsigned __ballot_sync(unsigned, bool vote) {
  shim::fibres[threadIdx.x].ballot = vote;
  shim::wait(shim::AT_BALLOT);
  return shim::fibres[threadIdx.x].ballot;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  if (!grid.x || !block.x || block.x > shim::MOST_THREADS || block.x % shim::WARP) return "invalid configuration";
  shim::kernel = [=] { kernel(*static_cast<Argument*>(arguments[0])); };
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx.x = shim::in_turn(i, grid.x);
    if (const cudaError_t error = shim::run_block(block.x)) return error;
  }
  return cudaSuccess;
}

}  // namespace
