#pragma once

#include <cstdint>

#include "kernels/adamw.hpp"
#include "tensor/tensor.hpp"

namespace ftune::optim {

// One of AdamW's running averages: fp32 numbers, or a byte each and an fp32 scale for every 256.
class Moment {
 public:
  enum class Storage { fp32, signed_bytes, unsigned_bytes };

  // Zero, with the shape and the device of `master`.
  Moment(const Tensor& master, Storage storage);

  static std::int64_t bytes(std::int64_t elements, bool eight_bit);

  bool eight_bit() const { return storage_ != Storage::fp32; }
  const Tensor& values() const { return values_; }
  const Tensor& scales() const { return scales_; }  // Undefined in fp32.
  kernels::Moment pointers() const;

  // As fp32 numbers, on the CPU only.
  Tensor read() const;
  void write(const Tensor& numbers) const;

 private:
  Storage storage_;
  Tensor values_;
  Tensor scales_;
};

}  // namespace ftune::optim
