#pragma once

#include <cstdint>

#include "kernels/adamw.hpp"
#include "optim/trained_tensors.hpp"

namespace ftune::optim {

using kernels::MomentStorage;

// One of AdamW's running averages: in fp32, in bf16 with stochastic rounding, or as a byte each and
// an fp32 scale for every 256.
class Moment {
 public:
  enum class Kind { mean, square };

  // It starts at zero.
  Moment(const TrainedTensor& tensor, Kind kind);

  static MomentStorage storage_for(const TrainedTensor& tensor);
  // Of the values, which may lie on the host, and of the scales, which never do.
  static std::int64_t value_bytes(const TrainedTensor& tensor);
  static std::int64_t scale_bytes(const TrainedTensor& tensor);

  bool eight_bit() const { return scales_.defined(); }
  const Tensor& values() const { return values_; }
  const Tensor& scales() const { return scales_; }
  kernels::Moment pointers() const;

  // As fp32 numbers, on the CPU only. `updates` is how many came before this one.
  Tensor read() const;
  void write(const Tensor& numbers, std::int64_t updates) const;

 private:
  Kind kind_;
  std::uint64_t key_;
  std::int64_t offset_;
  Tensor values_;
  Tensor scales_;
};

}  // namespace ftune::optim
