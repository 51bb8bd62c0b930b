#include "model/vision/kept_tokens.hpp"

#include <c10/util/accumulate.h>

#include "tensor/transfer.hpp"

namespace ftune::vision {

KeptTokens::KeptTokens(std::int64_t bytes, const at::TensorOptions& options)
    : ring_(empty_on_host({bytes / static_cast<std::int64_t>(options.dtype().itemsize())},
                          options)) {}

Tensor KeptTokens::find(const Key& key) const {
  const auto found = kept_.find(key);
  return found == kept_.end() ? Tensor() : found->second;
}

Tensor KeptTokens::make_room(at::IntArrayRef shape) {
  const std::int64_t size = c10::multiply_integers(shape);
  if (!ring_.defined() || size > ring_.numel()) return {};
  const std::int64_t first = next_ + size <= ring_.numel() ? next_ : 0;
  next_ = first + size;
  std::erase_if(kept_, [&](const auto& entry) {
    const Tensor& old = entry.second;
    return old.storage_offset() < next_ && first < old.storage_offset() + old.numel();
  });
  return ring_.narrow(0, first, size).view(shape);
}

}  // namespace ftune::vision
