#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "tensor/tensor.hpp"

namespace ftune {

// Work that is issued many times over. On a GPU it is captured as a CUDA graph, so that one launch
// starts all its kernels; on the CPU it is simply called.
class Graph {
 public:
  // `work` must use the same addresses every time, and never wait for the device. On a GPU it also
  // runs once here, so running it twice in a row must do no harm.
  Graph(at::Device device, std::function<void()> work);
  // For work that can't be captured: it is called on any device.
  explicit Graph(std::function<void()> work) : work_(std::move(work)) {}

  void run() const;

 private:
  struct Captured;
  std::function<void()> work_;  // It also keeps alive the tensors that the graph uses.
  std::shared_ptr<Captured> captured_;
};

}  // namespace ftune
