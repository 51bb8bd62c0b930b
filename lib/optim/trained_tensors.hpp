#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/trained_tensors.hpp"
#include "tensor/tensor.hpp"

namespace ftune::optim {

// The three have one shape. `master` and `gradient` are contiguous, and fp32 unless said.
struct TrainedTensor {
  std::string name;
  Tensor value;
  Tensor master;    // For a bf16 value, it may be int16 remainders: see tensor/split_master.hpp.
  Tensor gradient;  // In bf16 if it has `additions`: see `GradientSum`.
  bool decays = false;
  bool eight_bit = false;      // Its moments, unless it has fewer than 4,096 elements.
  std::optional<Shard> shard;  // It starts at a multiple of 256 elements, or has no rows.
  std::int64_t partition = 0;  // Those of one partition are on one device.
  Tensor additions;
  bool bf16_moments = false;  // Unless they have 8 bits.
  bool moments_on_host = false;

  bool is_split() const { return master.scalar_type() == at::kShort; }
  // Of its first element, in the whole of which it may be a shard.
  std::int64_t offset() const {
    return shard ? shard->first * c10::multiply_integers(value.sizes().slice(1)) : 0;
  }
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
