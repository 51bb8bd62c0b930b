#include "ops/four_bit_product.hpp"

#include <algorithm>
#include <bit>

#include "kernels/four_bit_product.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

Tensor unpacked(const Tensor& input, std::span<const FourBit> parts, const Tensor& border,
                std::int64_t outputs) {
  Tensor whole = input.new_empty({outputs, input.size(1)});
  for (std::int64_t row = 0; const FourBit& part : parts) {
    dequantize(part, whole.narrow(0, row, part.rows).narrow(1, 0, part.columns));
    row += part.rows;
  }
  if (border.defined()) whole.slice(1, parts.front().columns).copy_(border);
  return whole;
}

bool kernel_fits(const Tensor& input, std::span<const FourBit> parts, const Tensor& border) {
  const auto whole_units = [](std::int64_t size) { return size % kernels::kProductUnit == 0; };
  const auto fits = [&](const FourBit& part) {
    return whole_units(part.columns) && whole_units(part.block_size);
  };
  return input.scalar_type() != at::kFloat && packable({input, border}) &&
         whole_units(input.size(1)) && parts.size() <= kernels::kMostPackedParts &&
         std::ranges::all_of(parts, fits);
}

kernels::PackedPart for_kernel(const FourBit& part) {
  const auto if_nested = [&](const Tensor& floats) {
    return part.nested() ? floats.const_data_ptr<float>() : nullptr;
  };
  return {.rows = static_cast<int>(part.rows),
          .block_bits = std::countr_zero(static_cast<std::uint64_t>(part.block_size)),
          .codes = part.codes.const_data_ptr<std::uint8_t>(),
          .table = part.table.const_data_ptr<float>(),
          .scales = part.scales.const_data_ptr(),
          .group_maxima = if_nested(part.group_maxima),
          .scale_table = if_nested(part.scale_table),
          .offset = if_nested(part.offset)};
}

}  // namespace

void four_bit_product(const Tensor& output, const Tensor& input, std::span<const FourBit> parts,
                      const Tensor& border, Blend blend) {
  const std::int64_t margin = border.defined() ? border.size(1) : 0;
  std::int64_t outputs = 0;
  for (const FourBit& part : parts) {
    expect_shape(input, {output.size(0), part.columns + margin});
    outputs += part.rows;
  }
  expect_shape(output, {input.size(0), outputs});
  if (border.defined()) expect_shape(border, {outputs, margin});
  dispatch(
      "four_bit_product", input,
      {kernel_fits(input, parts, border), outputs * input.size(1) * input.element_size()},
      [&] { matmul(output, input, unpacked(input, parts, border, outputs).t(), blend); },
      [&](kernels::Stream stream) {
        kernels::FourBitProduct job{.input = matrix(input),
                                    .border = matrix(border),
                                    .scale = static_cast<float>(blend.scale),
                                    .keep = static_cast<float>(blend.keep),
                                    .output = matrix(output)};
        std::ranges::transform(parts, std::begin(job.parts), for_kernel);
        kernels::four_bit_product(job, compute_capability(input.device()), stream);
      });
}

}  // namespace ftune::ops
