// Moving tensors between a device and the host.
#pragma once

#include <cstdint>
#include <memory>

#include "tensor/tensor.hpp"

namespace ftune {

// Bytes on the host that `device` can copy to and from at full speed. Unlike LibTorch's pinned
// memory, it isn't rounded up to a power of two.
Tensor host_buffer(std::int64_t bytes, at::Device device);

// A tensor of the device whose memory is the host's. Kernels read it over the bus, which suits a
// large table of which they want few rows.
Tensor empty_on_host(at::IntArrayRef shape, const at::TensorOptions& options);

// A copy that runs on a stream of its own while the device computes, after all the work that was
// issued before it. On the CPU it is made at once.
class Transfer {
 public:
  // Both are contiguous bytes, and must be left alone until `await`.
  Transfer(const Tensor& to, const Tensor& from);

  // Work that is issued after this waits for the copy. The host doesn't.
  void await() const;

 private:
  struct Event;
  std::shared_ptr<Event> done_;
  Tensor source_;  // Held, so that its memory isn't given to another tensor.
};

}  // namespace ftune
