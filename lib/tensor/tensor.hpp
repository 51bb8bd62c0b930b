#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

namespace ftune {

using at::Tensor;

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

constexpr std::int64_t round_up(std::int64_t amount, std::int64_t unit) {
  return (amount + unit - 1) / unit * unit;
}

// A matrix [tokens, width] with spare columns after each row. A LoRA layer puts its low-rank
// product there, and so gets the base product and the adapter's from one multiplication.
class Activations {
 public:
  // With no spare columns.
  explicit Activations(Tensor values) : width_(values.size(1)), storage_(std::move(values)) {}

  // Uninitialised.
  Activations(std::int64_t tokens, std::int64_t width, std::int64_t margin,
              at::TensorOptions options)
      : width_(width), storage_(at::empty({tokens, width + margin}, options)) {}

  Tensor values() const { return with_margin(0); }
  bool has_margin(std::int64_t columns) const { return width_ + columns <= storage_.size(1); }
  Tensor margin(std::int64_t columns) const { return storage_.narrow(1, width_, columns); }
  Tensor with_margin(std::int64_t columns) const { return storage_.narrow(1, 0, width_ + columns); }

 private:
  std::int64_t width_;
  Tensor storage_;
};

}  // namespace ftune
