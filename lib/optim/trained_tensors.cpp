#include "optim/trained_tensors.hpp"

#include <map>
#include <span>
#include <utility>

#include "ops/dispatch.hpp"

namespace ftune::optim {

TensorGroup::TensorGroup(std::vector<TrainedTensor> tensors) : tensors_(std::move(tensors)) {
  std::vector<kernels::TrainedTensor> rows;
  std::vector<kernels::Chunk> chunks;
  for (const TrainedTensor& tensor : tensors_) {
    ops::expect_shape(tensor.master, tensor.value.sizes());
    ops::expect_shape(tensor.gradient, tensor.value.sizes());
    for (std::int64_t first = 0; first < tensor.value.numel(); first += kernels::kChunk)
      chunks.push_back({std::ssize(rows), first});
    rows.push_back({.value = ops::matrix(tensor.value),
                    .master = tensor.master.data_ptr(),
                    .gradient = tensor.gradient.data_ptr(),
                    .additions = tensor.additions.defined()
                                     ? tensor.additions.data_ptr<std::int64_t>()
                                     : nullptr,
                    .is_split = tensor.is_split(),
                    .is_packed = ops::packable({tensor.value, tensor.master, tensor.gradient}),
                    .decays = tensor.decays});
  }
  if (chunks.empty()) chunks.push_back({0, 0});  // A rank with no rows still takes part.
  const at::Device device = tensors_.front().value.device();
  tensor_table_ = upload(std::as_bytes(std::span(rows)), at::kByte, device);
  chunk_table_ = upload(std::as_bytes(std::span(chunks)), at::kByte, device);
}

kernels::TrainedTensors TensorGroup::tables() const {
  return {.tensors = static_cast<const kernels::TrainedTensor*>(tensor_table_.const_data_ptr()),
          .chunks = static_cast<const kernels::Chunk*>(chunk_table_.const_data_ptr()),
          .chunk_count = static_cast<std::int64_t>(chunk_table_.nbytes() / sizeof(kernels::Chunk))};
}

std::vector<TensorGroup> by_partition(const std::vector<TrainedTensor>& tensors) {
  std::map<std::int64_t, std::vector<TrainedTensor>> sorted;
  for (const TrainedTensor& tensor : tensors) sorted[tensor.partition].push_back(tensor);
  std::vector<TensorGroup> groups;
  groups.reserve(sorted.size());
  for (auto& [partition, own] : sorted) groups.emplace_back(std::move(own));
  return groups;
}

}  // namespace ftune::optim
