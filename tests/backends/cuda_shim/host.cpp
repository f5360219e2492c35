// Host entry points for the kernels, which "kernels.cu" stands for here.
//
// Every launch runs twice, and the results must match bit for bit. The runs differ in the order of the threads, in
// what the output buffers held before, and in which end of each array touches a page that may not be read.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <list>
#include <mutex>

#define forward forward_on_device
#define backward backward_on_device
#include "kernels.cu"
#undef forward
#undef backward

namespace {

struct Fenced {
  const size_t page = sysconf(_SC_PAGESIZE), inside;
  char* const map;
  BE::Tensor tensor;

  explicit Fenced(const BE::Tensor& like)
      : inside((like.nbytes() + page - 1) / page * page),
        map(static_cast<char*>(mmap(nullptr, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        tensor(map + page + (shim::reversed ? inside - like.nbytes() : 0), like.shape_ptr(), like.ndim(),
               like.dtype()) {
    mprotect(map + page, inside, PROT_READ | PROT_WRITE);
  }
  ~Fenced() { munmap(map, inside + 2 * page); }
};

std::mutex only_one;  // The shim's fibres are global, and each host device calls from its own thread.

template <class Launch>
void twice(std::vector<BE::Tensor> arguments, std::vector<BE::Tensor> results, Launch launch) {
  const std::lock_guard lock(only_one);
  for (const bool second : {false, true}) {
    shim::reversed = second;
    std::list<Fenced> memory;
    std::vector<BE::Tensor> x, y;
    for (const BE::Tensor& argument : arguments) {
      x.push_back(memory.emplace_back(argument).tensor);
      std::memcpy(x.back().data_ptr(), argument.data_ptr(), argument.nbytes());
    }
    for (const BE::Tensor& result : results) {
      y.push_back(memory.emplace_back(result).tensor);
      std::memset(y.back().data_ptr(), second ? 0xff : 0x7f, result.nbytes());
    }
    launch(x, y);
    for (size_t i = 0; i < y.size(); ++i) {
      if (!second) std::memcpy(results[i].data_ptr(), y[i].data_ptr(), y[i].nbytes());
      BE_CHECK(!std::memcmp(results[i].data_ptr(), y[i].data_ptr(), y[i].nbytes()))
          << "result " << i << " depends on the order of the threads, or is not fully written";
    }
  }
}

using T = BE::Tensor;

}  // namespace

void forward(T a, T b, T c, T d, T e, T f, T p, T q, T r, int32_t loop, int32_t steps) {
  twice({a, b, c, d, e, f}, {p, q, r}, [=](auto& x, auto& y) {
    forward_on_device(x[0], x[1], x[2], x[3], x[4], x[5], y[0], y[1], y[2], loop, steps, 0);
  });
}

void backward(T a, T b, T c, T d, T e, T f, T g, T h, T p, T q, T r, int32_t loop, int32_t steps) {
  twice({a, b, c, d, e, f, g, h}, {p, q, r}, [=](auto& x, auto& y) {
    backward_on_device(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], y[0], y[1], y[2], loop, steps, 0);
  });
}
