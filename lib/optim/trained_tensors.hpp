#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/trained_tensors.hpp"
#include "tensor/tensor.hpp"

namespace ftune::optim {

// The three have one shape. `master` and `gradient` are contiguous and fp32.
struct TrainedTensor {
  std::string name;
  Tensor value;
  Tensor master;
  Tensor gradient;
  bool decays = false;
  bool eight_bit = false;      // Its moments, unless it has fewer than 4,096 elements.
  std::optional<Shard> shard;  // It starts at a multiple of 256 elements, or has no rows.
  std::int64_t partition = 0;  // Those of one partition are on one device.
};

// One partition's tensors, which one launch of a kernel goes through. Their values have one type.
class TensorGroup {
 public:
  explicit TensorGroup(std::vector<TrainedTensor> tensors);

  const std::vector<TrainedTensor>& tensors() const { return tensors_; }
  at::Device device() const { return tensor_table_.device(); }
  bool in_fp16() const { return tensors_.front().value.scalar_type() == at::kHalf; }
  kernels::TrainedTensors tables() const;

 private:
  std::vector<TrainedTensor> tensors_;
  Tensor tensor_table_;  // As bytes on the device.
  Tensor chunk_table_;
};

// In the order of the partitions.
std::vector<TensorGroup> by_partition(const std::vector<TrainedTensor>& tensors);

}  // namespace ftune::optim
