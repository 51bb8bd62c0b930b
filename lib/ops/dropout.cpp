#include "ops/dropout.hpp"

#include <algorithm>
#include <cmath>

#include <ATen/ops/empty.h>

#include "kernels/dropout.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

using kernels::kMaskLevels;
using kernels::kPack;

// However near 0 or 1 the probability is, some elements are dropped and some are kept.
std::uint32_t dropped_levels(double probability) {
  return static_cast<std::uint32_t>(
      std::clamp(std::round(probability * kMaskLevels), 1.0, kMaskLevels - 1.0));
}

// On the CPU: the job's scale for what is kept, and 0 for the rest.
Tensor factors_of(const kernels::Dropout& job) {
  const std::int64_t width = round_up(job.input.columns, kPack);
  const Tensor factors = at::empty({job.input.rows, width}, at::kFloat);
  auto* next = factors.data_ptr<float>();
  for (std::int64_t row = 0; row < job.input.rows; ++row) {
    for (std::uint32_t pack = 0; pack < width / kPack; ++pack) {
      const kernels::Verdicts verdicts = job.of_pack(row, pack);
      for (unsigned i = 0; i < kPack; ++i)
        *next++ = job.scale * static_cast<float>(verdicts.keeps(i));
    }
  }
  return factors.narrow(1, 0, job.input.columns);
}

}  // namespace

double Dropout::scale() const {
  if (format_1 || !applies()) return 1 / (1 - probability);
  return static_cast<double>(kMaskLevels) / (kMaskLevels - dropped_levels(probability));
}

kernels::Mask Dropout::mask() const {
  if (!applies()) return {};
  return {row_keys.const_data_ptr<std::int64_t>(), key.value(), dropped_levels(probability)};
}

void drop(const Tensor& output, const Tensor& input, const Dropout& dropout, Blend blend) {
  expect_shape(output, input.sizes());
  expect_shape(dropout.row_keys, {input.size(0)});
  const auto job = [&] {
    return kernels::Dropout{
        .input = matrix(input),
        .mask = dropout.mask(),
        .format_1_probability = dropout.format_1 ? static_cast<float>(dropout.probability) : 0,
        .scale = static_cast<float>(blend.scale),
        .keep = static_cast<float>(blend.keep),
        .output = matrix(output),
        .packed = packable({input, output})};
  };
  dispatch(
      "dropout", input, kAllInputs,
      [&] {
        const Tensor kept = factors_of(job()).mul_(input);
        output.copy_(blend.keep == 0 ? kept : kept.add_(output, blend.keep));
      },
      [&](kernels::Stream stream) { kernels::dropout(job(), stream); });
}

}  // namespace ftune::ops
