#pragma once

#include <cstdint>
#include <vector>

#include "model/blocks/block.hpp"
#include "tensor/transfer.hpp"

namespace ftune {

// What a block saved, between its forward and its backward pass: on the device, or on the host.
// A move in either direction is started early and finished later, while other blocks compute.
class Stash {
 public:
  Stash() = default;
  explicit Stash(Saved saved) : saved_(std::move(saved)) {}

  // Copies to `host`, from byte `offset`, and returns the offset after it.
  std::int64_t start_offload(const Tensor& host, std::int64_t offset);
  // Frees the device's copy. This and the next do nothing unless there is something to move.
  void finish_offload();
  void start_return();

  // Waits for any return, and leaves the stash empty.
  Saved take();

 private:
  // A tensor's whole storage moves, and the tensor is made again as the same view of it.
  struct Offloaded {
    std::size_t slot;
    Tensor host;
    at::TensorOptions options;
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    std::int64_t storage_offset;
  };

  void finish_transfers();

  Saved saved_;
  std::vector<Offloaded> offloaded_;
  std::vector<Transfer> transfers_;
};

}  // namespace ftune
