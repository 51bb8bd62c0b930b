// One block of memory for all the temporary tensors of a pass.
//
// A pass makes the same tensors in the same order for every batch, and none is larger than for the
// largest batch. So it is recorded once, for that batch, on the meta device, where tensors have
// shapes and no memory. That gives its exact footprint, and a place for each tensor.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "plan/layout.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// The lifetimes of the tensors that `pass` gets from `scratch`. None may outlive it.
std::vector<Lifetime> record_scratch(const std::function<void()>& pass);

class Arena {
 public:
  Arena(std::int64_t bytes, at::Device device);
  // In bytes that it shares with others, who take turns with it.
  explicit Arena(Tensor memory) : memory_(std::move(memory)) {}

  // Runs `pass`, with `scratch` giving out this memory. Throws if it strays from its recording.
  void run(const Layout& layout, const std::function<void()>& pass) const;

  // Its bytes, for other uses between passes. The next pass overwrites them.
  const Tensor& memory() const { return memory_; }

 private:
  Tensor memory_;
};

}  // namespace ftune
