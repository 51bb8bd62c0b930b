#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "tensor/tensor.hpp"

namespace ftune {

// The host memory that state waits in for the disk, lent out in blocks. Pinning is slow, so it
// starts with just enough to keep a disk busy, and takes the rest only when it is asked to.
class SaveBuffer {
 public:
  // Every plan sets this much aside, if the state needs it. The rest is memory that is to spare.
  static constexpr std::int64_t kAssuredBytes = 1 << 30;

  SaveBuffer(std::int64_t most_bytes, at::Device device);

  // Another thread takes the rest, a little at a time. It stops short if the host runs low.
  void grow();

  // Waits for a free block of bytes. The block is free again when no view of it is left, which must
  // be before the buffer goes.
  Tensor borrow();

 private:
  void add_slab();
  void add_block(Tensor block);

  at::Device device_;
  std::int64_t most_bytes_;
  std::int64_t bytes_ = 0;

  std::mutex mutex_;
  std::condition_variable has_free_;
  std::vector<Tensor> free_;
  std::jthread growing_;  // Last, so that it stops first.
};

}  // namespace ftune
