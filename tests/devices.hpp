#pragma once

#include <ATen/Context.h>
#include <catch2/catch_test_macros.hpp>

#include "tensor/device.hpp"

namespace ftune {

// The types for a TEMPLATE_TEST_CASE that runs on both.
struct Cpu {
  static at::TensorOptions open(Precision precision) { return open_device("cpu", precision); }
};

struct Gpu {
  static at::TensorOptions open(Precision precision) {
    if (!kWithCuda || !at::hasCUDA()) SKIP("needs a CUDA device");
    if (precision == Precision::bf16 && open(Precision::automatic).dtype() != at::kBFloat16)
      SKIP("needs a GPU with bf16");
    return open_device("cuda", precision);
  }
};

// ‖actual − expected‖ / ‖expected‖, which is NaN if either has one.
inline double relative_error(const Tensor& actual, const Tensor& expected) {
  const Tensor wanted = expected.cpu().to(at::kDouble);
  const auto error = (actual.cpu().to(at::kDouble) - wanted).norm().item<double>();
  return error == 0 ? 0 : error / wanted.norm().item<double>();
}

}  // namespace ftune
