// What a frozen tower made of the latest views, so that later passes needn't run it again.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "tensor/tensor.hpp"

namespace ftune::vision {

// A ring buffer in pinned host memory, which the device reads and writes in the order of its other
// work. So it takes none of a GPU's memory, and the host never waits.
class KeptTokens {
 public:
  using Key = std::pair<std::string, std::int64_t>;  // A picture's digest, and which of its views.

  KeptTokens() = default;  // With no room.
  KeptTokens(std::int64_t bytes, const at::TensorOptions& options);

  // Undefined if it isn't kept. It is good until the next `make_room`.
  Tensor find(const Key& key) const;

  // In place of the oldest; undefined if it is larger than the whole. Once filled, it can be kept.
  Tensor make_room(at::IntArrayRef shape);
  void keep(const Key& key, const Tensor& room) { kept_[key] = room; }

 private:
  Tensor ring_;
  std::int64_t next_ = 0;
  std::map<Key, Tensor> kept_;
};

}  // namespace ftune::vision
