#pragma once

#include <cstdint>
#include <set>

#include "tensor/tensor.hpp"

namespace ftune {

// Counts each storage once, however many views there are of it.
class Storages {
 public:
  // The bytes that the allocator gave it, or 0 if it was counted before.
  std::int64_t add(const Tensor& tensor) {
    if (!tensor.defined() || !seen_.insert(tensor.storage().unsafeGetStorageImpl()).second)
      return 0;
    return round_up(static_cast<std::int64_t>(tensor.storage().nbytes()), 512);
  }

 private:
  std::set<const void*> seen_;
};

}  // namespace ftune
