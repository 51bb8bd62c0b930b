#include "model/weight_streamer.hpp"

#include <algorithm>
#include <iterator>

#include <ATen/ops/empty.h>

namespace ftune {
namespace {

constexpr std::int64_t kAlignment = 512;  // As the allocator's, so that kernels run alike.

}  // namespace

WeightStreamer::WeightStreamer(at::Device device) {
  for (Buffer& buffer : buffers_)
    buffer.memory = at::empty({0}, at::dtype(at::kByte).device(device));
}

// Views share the storage and not its address, so they follow it when it grows.
Tensor WeightStreamer::new_view(std::int64_t unit, at::IntArrayRef shape, at::ScalarType type) {
  const std::size_t next = layers_.size() % buffers_.size();
  Layer& layer = layers_.try_emplace(unit, Layer{next}).first->second;
  const Tensor& memory = buffers_[layer.buffer].memory;
  const auto size =
      c10::multiply_integers(shape) * static_cast<std::int64_t>(at::elementSize(type));
  const std::int64_t first = layer.bytes;
  layer.bytes += round_up(size, kAlignment);
  if (layer.bytes > memory.numel()) memory.resize_({layer.bytes});
  return memory.narrow(0, first, size).view(type).view(shape);
}

bool WeightStreamer::is_view(const Tensor& tensor) const {
  return std::ranges::any_of(
      buffers_, [&](const Buffer& buffer) { return tensor.is_alias_of(buffer.memory); });
}

Tensor WeightStreamer::resident(std::int64_t unit, const Tensor& view) {
  std::vector<Resident>& residents = layers_.at(unit).residents;
  for (const Resident& known : residents) {
    if (known.view.is_same(view)) return known.value;
  }
  residents.push_back({view, view.new_empty(view.sizes())});
  return residents.back().value;
}

Tensor WeightStreamer::on_host(std::int64_t unit, const Tensor& view) {
  Layer& layer = layers_.at(unit);
  if (!layer.image.defined()) {
    const Tensor built = buffers_[layer.buffer].memory.narrow(0, 0, layer.bytes);
    layer.image = empty_on_host({layer.bytes}, built.options());
    Transfer(layer.image, built).await();
  }
  return layer.image.view(view.scalar_type())
      .as_strided(view.sizes(), view.strides(), view.storage_offset());
}

// A transfer follows all the work that was issued before it, so the buffer's last layer is done.
void WeightStreamer::start_copy(const Layer& layer) {
  Buffer& buffer = buffers_[layer.buffer];
  if (buffer.layer == &layer) return;
  buffer.arrival.emplace(buffer.memory.narrow(0, 0, layer.bytes), layer.image);
  buffer.layer = &layer;
}

// The images may have been written to since the last pass.
void WeightStreamer::begin(PassKind pass) {
  inner_->begin(pass);
  goes_backward_ = false;
  for (Buffer& buffer : buffers_) buffer.layer = nullptr;
  if (pass != PassKind::none && !layers_.empty()) start_copy(layers_.begin()->second);
}

// The backward pass finds its first two layers where the forward pass left them.
void WeightStreamer::fetch(std::int64_t unit) {
  inner_->fetch(unit);
  const auto found = layers_.find(unit);
  if (found == layers_.end()) return;
  const Layer& layer = found->second;
  start_copy(layer);
  if (goes_backward_ && found != layers_.begin()) start_copy(std::prev(found)->second);
  if (!goes_backward_ && std::next(found) != layers_.end()) start_copy(std::next(found)->second);
  buffers_[layer.buffer].arrival.value().await();
  for (const Resident& part : layer.residents) part.view.copy_(part.value);
}

void WeightStreamer::reduce(std::int64_t unit) {
  inner_->reduce(unit);
  goes_backward_ = true;
}

}  // namespace ftune
