// One block of memory, on each partition, for all the temporary tensors of a pass.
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

// For the rest of the running pass, `scratch` uses this partition's memory. A pass starts on 0.
void use_scratch_of(std::int64_t partition);

// How many tensors the running pass has had from `scratch`. A part of it that is replayed from a
// graph draws none, so the pass then skips to the count that it had after the capture.
std::int64_t scratch_count();
void skip_scratch_to(std::int64_t drawn);

// For a part of a pass that only some batches need. A recording always runs it. None of its scratch
// memory, which starts on `device`, may outlive it.
void run_or_skip(bool is_needed, at::Device device, const std::function<void()>& part);

// Runs `work` with `scratch` drawing on the allocator, whatever pass is running.
void outside_arena(const std::function<void()>& work);

class Arena {
 public:
  // In these bytes, for each partition. It may share them with others, who take turns with it.
  explicit Arena(std::vector<Tensor> memory) : memory_(std::move(memory)) {}

  // Runs `pass`, with `scratch` giving out this memory. Throws if it strays from its recording.
  void run(const Layout& layout, const std::function<void()>& pass) const;

  // Its bytes, for other uses between passes. The next pass overwrites them.
  const std::vector<Tensor>& memory() const { return memory_; }

 private:
  std::vector<Tensor> memory_;
};

}  // namespace ftune
