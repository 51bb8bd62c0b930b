#include "checkpoint/save_buffer.hpp"

#include <algorithm>
#include <cstring>
#include <exception>
#include <utility>

#include <ATen/ops/from_blob.h>

#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/transfer.hpp"

namespace ftune {
namespace {

// What is pinned at once. Kernel launches wait while the driver does that.
constexpr std::int64_t kSlabBytes = 64 << 20;
constexpr std::int64_t kBlockBytes = 16 << 20;

// The plan knows the host's size, but not what other programs hold of it.
void require_free_memory() {
  const std::int64_t free = free_host_memory();
  if (free < host_memory() / 10) throw Error("only {} of the host is free", human_bytes(free));
}

}  // namespace

SaveBuffer::SaveBuffer(std::int64_t most_bytes, at::Device device)
    : device_(device), most_bytes_(most_bytes) {
  add_slab();
}

void SaveBuffer::grow() {
  if (growing_.joinable()) return;
  growing_ = std::jthread([this](const std::stop_token& stop) {
    try {
      while (bytes_ < most_bytes_ && !stop.stop_requested()) {
        if (bytes_ >= kAssuredBytes) require_free_memory();
        add_slab();
      }
    } catch (const std::exception& failure) {
      log::warn("{}, so saves get a buffer of {} instead of {}, and hold training up for longer",
                failure.what(), human_bytes(bytes_), human_bytes(most_bytes_));
    }
  });
}

Tensor SaveBuffer::borrow() {
  std::unique_lock lock(mutex_);
  has_free_.wait(lock, [&] { return !free_.empty(); });
  const Tensor block = free_.back();
  free_.pop_back();
  lock.unlock();
  return at::from_blob(
      block.data_ptr(), block.sizes(), [this, block](void* /*memory*/) { add_block(block); },
      block.options());
}

void SaveBuffer::add_slab() {
  const Tensor slab = host_buffer(std::min(kSlabBytes, most_bytes_ - bytes_), device_);
  // Unless it is pinned, the host counts it as free until it is touched.
  if (device_.is_cpu()) std::memset(slab.data_ptr(), 0, slab.nbytes());
  bytes_ += slab.numel();
  for (Tensor& block : slab.split(kBlockBytes)) add_block(std::move(block));
}

void SaveBuffer::add_block(Tensor block) {
  const std::scoped_lock lock(mutex_);
  free_.push_back(std::move(block));
  has_free_.notify_one();
}

}  // namespace ftune
