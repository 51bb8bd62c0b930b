#include "ops/dropout.hpp"

#include <cmath>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

constexpr std::int64_t kRows = 256;
constexpr std::int64_t kWidth = 2048;
constexpr double kMostDeviations = 4.5;

ops::Dropout dropout_of(double probability, std::string_view module) {
  return {probability, RandomKey().with(module),
          Inputs(at::kFloat).integers(kRows, std::int64_t{1} << 62)};
}

// 1 for what is kept.
Tensor mask_of(const ops::Dropout& dropout) {
  const Tensor ones = Inputs(at::kFloat).output(dropout.row_keys.size(0), kWidth).fill_(1);
  ops::drop(ones, ones, dropout);
  return ones.contiguous();
}

// If the values are independent, with mean 0 and variance 1, so is this.
double deviations(const Tensor& values) {
  return std::abs(values.sum().item<double>()) / std::sqrt(static_cast<double>(values.numel()));
}

}  // namespace

TEST_CASE("dropout drops the stated share, whatever it does to neighbours and other adapters") {
  const double share = GENERATE(0.05, 0.5, 0.99);
  const auto standardized = [&](std::string_view module) {
    return (mask_of(dropout_of(share, module)) - (1 - share)) / std::sqrt(share * (1 - share));
  };
  const Tensor own = standardized("q_proj");
  CHECK(deviations(own) < kMostDeviations);
  CHECK(deviations(own * standardized("k_proj")) < kMostDeviations);
  CHECK(deviations(own * own.roll(1, 0)) < kMostDeviations);
  for (std::int64_t distance = 1; distance <= 16; ++distance) {
    INFO(distance);
    CHECK(deviations(own * own.roll(distance, 1)) < kMostDeviations);
  }
}

TEST_CASE("dropout's scale keeps the mean, also next to 0 and 1") {
  const double share = GENERATE(1e-9, 0.05, 1 - 1e-9);
  const ops::Dropout dropout = dropout_of(share, "q_proj");
  const double kept = 1 / dropout.scale();
  CHECK(std::abs(kept - (1 - share)) < 4e-5);
  CHECK(deviations((mask_of(dropout) - kept) / std::sqrt(kept * (1 - kept))) < kMostDeviations);
}

TEST_CASE("a row's mask follows its key, and not its place") {
  const ops::Dropout dropout = dropout_of(0.3, "q_proj");
  const Tile some{37, 100};
  CHECK(mask_of(dropout.rows(some)).equal(some.of(mask_of(dropout))));
}

}  // namespace ftune
