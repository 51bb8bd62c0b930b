#include "ops/gradient_scale.hpp"

#include <cmath>

#include <ATen/ops/full.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "tests/devices.hpp"

namespace ftune {

TEMPLATE_TEST_CASE("a gradient's scale is the power of two that brings it to the level", "", Cpu,
                   Gpu) {
  const auto [largest, level, expected] = GENERATE(table<double, double, double>({
      {0x1p-30, 1, 0x1p30},
      {0x1.8p-30, 1, 0x1p29},
      {3000, 4, 0x1p-10},
      {1, 0, 0x1p-10},  // Without a main loss, an auxiliary one isn't lost.
      {0x1p-20, 0, 1},
      {0x1p-100, 1, 0x1p48},
      {0, 1, 1},
      {0, 0, 1},
      {std::nan(""), 1, 1},
  }));
  const at::TensorOptions options = TestType::open(Precision::fp32);
  const Tensor gradient = at::full({33, 520}, largest / 3, options);
  gradient[32][519].fill_(-largest);
  const Tensor scale = ops::scale_to_level(gradient, at::full({1}, level, options));
  CHECK(scale.item<double>() == expected);
}

TEMPLATE_TEST_CASE("a gradient that is large enough is enlarged no further", "", Cpu, Gpu) {
  const auto [largest, level, expected] = GENERATE(table<double, double, double>(
      {{0x1p-30, 1, 0x1p25}, {0x1p-30, 0x1p-8, 0x1p17}, {1, 8, 1}, {32, 8, 0.25}, {0, 8, 1}}));
  const at::TensorOptions options = TestType::open(Precision::fp32);
  const Tensor scale = ops::scale_to_level(at::full({2, 8}, largest, options),
                                           at::full({1}, level, options), /*enough=*/0x1p-5);
  CHECK(scale.item<double>() == expected);
}

TEMPLATE_TEST_CASE("rows share the scale that suits the truly largest", "", Cpu, Gpu) {
  // The second row is 1, at a scale of 2^20.
  const auto [first, its_scale, expected] = GENERATE(table<double, double, double>(
      {{0, 1, 0x1p20}, {0x1p-14, 1, 0x1p14}, {1, 0x1p10, 0x1p10}, {3, 0x1p20, 0x1p20}}));
  const at::TensorOptions options = TestType::open(Precision::fp32);
  const Tensor gradient = at::full({2, 8}, 1, options.dtype(at::kHalf));
  const Tensor scales = at::full({2, 1}, 0x1p20, options);
  gradient[0].fill_(-first);
  scales[0].fill_(its_scale);
  CHECK(ops::common_scale(gradient, scales).item<double>() == expected);
  CHECK(ops::common_scale(gradient.zero_(), scales).item<double>() == 1);
}

}  // namespace ftune
