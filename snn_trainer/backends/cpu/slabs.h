// One worker's view of a program. Where there are several slabs it has its own, with one slab's parameters at a time.
#include "program.h"
#include "shares.h"

class SlabProgram {
  const Program& whole_;
  const size_t size_;
  std::unique_ptr<Program> own_;
  float* parameters_ = nullptr;
  int slab_ = 0;

 public:
  SlabProgram(const Program& whole, Numbers layout, size_t parameters, Scratch& scratch)
      : whole_(whole), size_(parameters / whole.slabs) {
    if (whole.slabs == 1) return;
    std::copy_n(whole.parameters, size_, parameters_ = scratch.take(size_));
    own_ = std::make_unique<Program>(layout, parameters_, whole.tables);
  }

  const Program& program() const { return own_ ? *own_ : whole_; }
  size_t offset() const { return slab_ * size_; }

  void move_to(const Group& group) {
    if (std::exchange(slab_, group.slab) == group.slab) return;
    std::copy_n(whole_.parameters + offset(), size_, parameters_);
    own_->take_up_parameters();
  }
};
