#pragma once

#include <functional>
#include <memory>

#include "tensor/tensor.hpp"

namespace ftune {

// Work for a GPU, captured as a CUDA graph, so that one launch starts all its kernels.
class Graph {
 public:
  // Runs none of the kernels. `work` must never wait for the device, and must have run before:
  // libraries set themselves up on first use, which they can't during a capture. The graph keeps
  // addresses, not tensors. What `work` allocates is overwritten by the thread's other graphs.
  Graph(at::Device gpu, const std::function<void()>& work);

  // On the current stream.
  void run() const;

 private:
  struct Captured;
  std::shared_ptr<Captured> captured_;
};

}  // namespace ftune
