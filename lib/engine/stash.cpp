#include "engine/stash.hpp"

#include <utility>

namespace ftune {
namespace {

Tensor storage_bytes(const Tensor& tensor) {
  const auto elements =
      static_cast<std::int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  return tensor.as_strided({elements}, {1}, 0).view(at::kByte);
}

}  // namespace

std::int64_t Stash::start_offload(const Tensor& host, std::int64_t offset) {
  for (std::size_t slot = 0; slot < saved_.size(); ++slot) {
    const Tensor& tensor = saved_[slot];
    if (!tensor.defined()) continue;
    const Tensor bytes = storage_bytes(tensor);
    offloaded_.push_back({slot, host.narrow(0, offset, bytes.size(0)), tensor.options(),
                          tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset()});
    transfers_.emplace_back(offloaded_.back().host, bytes);
    offset += bytes.size(0);
  }
  return offset;
}

void Stash::finish_transfers() {
  for (const Transfer& transfer : transfers_) transfer.await();
  transfers_.clear();
}

void Stash::finish_offload() {
  finish_transfers();
  for (const Offloaded& offloaded : offloaded_) saved_[offloaded.slot].reset();
}

void Stash::start_return() {
  for (const Offloaded& offloaded : std::exchange(offloaded_, {})) {
    const auto element_size = static_cast<std::int64_t>(offloaded.options.dtype().itemsize());
    const Tensor storage = scratch({offloaded.host.size(0) / element_size}, offloaded.options);
    transfers_.emplace_back(storage_bytes(storage), offloaded.host);
    saved_[offloaded.slot] =
        storage.as_strided(offloaded.sizes, offloaded.strides, offloaded.storage_offset);
  }
}

Saved Stash::take() {
  finish_transfers();
  return std::exchange(saved_, {});
}

}  // namespace ftune
