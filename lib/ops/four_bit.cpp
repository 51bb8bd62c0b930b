#include "ops/four_bit.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include <ATen/ops/empty.h>

#include "kernels/four_bit.hpp"
#include "ops/block_codes.hpp"
#include "ops/dispatch.hpp"
#include "support/error.hpp"

namespace ftune::ops {
namespace {

using kernels::kDynamicBlock;
using kernels::kNf4Block;
using std::int64_t;
using std::uint8_t;

int64_t divide_up(int64_t amount, int64_t unit) { return round_up(amount, unit) / unit; }

void quantize_tile(const Tensor& source, const Tensor& codes, const Tensor& scales) {
  dispatch(
      "quantize", source, kAllInputs,
      [&] {
        // An odd count is made even with a zero.
        const Tensor numbers = scales.new_zeros({2 * codes.numel()});
        numbers.narrow(0, 0, source.numel()).copy_(source.flatten());
        const Tensor pairs = codes.new_empty({codes.numel(), 2});
        encode_blocks(numbers, kNf4Block, pairs, scales,
                      [](float share) { return kernels::kNf4.nearest(share); });
        codes.copy_(pairs.select(1, 1)).add_(pairs.select(1, 0), 16);
      },
      [&](kernels::Stream stream) {
        kernels::quantize({matrix(source), codes.data_ptr<uint8_t>(), scales.data_ptr<float>()},
                          stream);
      });
}

void nest_scales(const Tensor& scales, const FourBit& into) {
  // In fp64, where the order of the sum, which differs between devices, is lost in the rounding.
  into.offset.copy_(scales.mean(at::kDouble));
  dispatch(
      "quantize", scales, kAllInputs,
      [&] {
        encode_blocks(scales - into.offset, kDynamicBlock, into.scales, into.group_maxima,
                      [](float share) { return kernels::kSignedBook.nearest(share); });
      },
      [&](kernels::Stream stream) {
        kernels::nest_scales({.scales = scales.const_data_ptr<float>(),
                              .count = scales.numel(),
                              .offset = into.offset.const_data_ptr<float>(),
                              .codes = into.scales.data_ptr<uint8_t>(),
                              .group_maxima = into.group_maxima.data_ptr<float>()},
                             stream);
      });
}

template <typename T>
void dequantize_as(const FourBit& weight, const Tensor& output) {
  const Tensor plain_scales =
      weight.nested()
          ? decode_blocks(weight.scales, weight.group_maxima,
                          std::span<const float, 256>(weight.scale_table.data_ptr<float>(), 256))
                .add_(weight.offset)
          : weight.scales;
  const auto* scales = plain_scales.const_data_ptr<float>();
  const auto* table = weight.table.const_data_ptr<float>();
  const auto* codes = weight.codes.const_data_ptr<uint8_t>();
  const kernels::Matrix rows = matrix(output);

  for (int64_t row = 0, index = 0; row < rows.rows; ++row) {
    T* next = static_cast<T*>(rows.data) + row * rows.stride;
    const int64_t row_end = index + rows.columns;
    while (index < row_end) {
      const int64_t block = index / weight.block_size;
      std::array<T, 16> values;
      std::transform(table, table + 16, values.begin(),
                     [&](float share) { return static_cast<T>(share * scales[block]); });
      const int64_t end = std::min(row_end, (block + 1) * weight.block_size);
      if (index % 2 != 0) *next++ = values[codes[index++ / 2] % 16];
      for (; index + 1 < end; index += 2) {
        const uint8_t pair = codes[index / 2];
        *next++ = values[pair / 16];
        *next++ = values[pair % 16];
      }
      if (index < end) *next++ = values[codes[index++ / 2] / 16];
    }
  }
}

void dequantize_reference(const FourBit& weight, const Tensor& output) {
  switch (matrix(output).type) {
    case kernels::Type::fp32: dequantize_as<float>(weight, output); break;
    case kernels::Type::bf16: dequantize_as<at::BFloat16>(weight, output); break;
    case kernels::Type::fp16: dequantize_as<at::Half>(weight, output); break;
  }
}

}  // namespace

int64_t FourBit::bytes() const {
  std::size_t sum = 0;
  for (const Tensor& part : {codes, table, scales, group_maxima, scale_table, offset}) {
    if (part.defined()) sum += part.nbytes();
  }
  return static_cast<int64_t>(sum);
}

FourBit empty_four_bit(int64_t rows, int64_t columns, int64_t block_size, Scales scales,
                       at::Device device) {
  const auto bytes = at::dtype(at::kByte).device(device);
  const auto floats = at::dtype(at::kFloat).device(device);
  const int64_t blocks = divide_up(rows * columns, block_size);
  FourBit weight{.rows = rows,
                 .columns = columns,
                 .block_size = block_size,
                 .codes = at::empty({divide_up(rows * columns, 2)}, bytes),
                 .table = at::empty({16}, floats),
                 .scales = at::empty({blocks}, scales == Scales::nested ? bytes : floats)};
  if (scales == Scales::nested) {
    weight.group_maxima = at::empty({divide_up(blocks, kDynamicBlock)}, floats);
    weight.scale_table = at::empty({256}, floats);
    weight.offset = at::empty({}, floats);
  }
  return weight;
}

FourBit empty_nf4(int64_t rows, int64_t columns, at::Device device) {
  return empty_four_bit(rows, columns, kNf4Block, Scales::nested, device);
}

void quantize(const FourBit& into, const std::function<Tensor(Tile)>& rows_of_source) {
  constexpr int64_t kTileElements = 4 << 20;
  if (into.block_size != kNf4Block || !into.nested()) {
    throw Error("quantize: expected a matrix from empty_nf4");
  }
  const at::Device device = into.codes.device();
  if (device.is_meta()) return;
  into.table.copy_(upload(std::as_bytes(std::span(kernels::kNf4.values)), at::kFloat, device));
  into.scale_table.copy_(
      upload(std::as_bytes(std::span(kernels::kSignedBook.values)), at::kFloat, device));

  const Tensor scales = into.table.new_empty(into.scales.sizes());
  // With rows in such multiples every tile starts a block, whatever the width.
  const int64_t tile_rows = round_up(divide_up(kTileElements, into.columns), kNf4Block);
  for (int64_t row = 0; row < into.rows; row += tile_rows) {
    const Tile tile{row, std::min(tile_rows, into.rows - row)};
    const Tensor source = rows_of_source(tile).to(device).contiguous();
    expect_shape(source, {tile.rows, into.columns});
    const auto part_of = [&](const Tensor& whole, int64_t unit) {
      return whole.narrow(0, row * into.columns / unit, divide_up(source.numel(), unit));
    };
    quantize_tile(source, part_of(into.codes, 2), part_of(scales, kNf4Block));
  }
  nest_scales(scales, into);
}

void dequantize(std::span<const FourBit> weights, const Tensor& output) {
  int64_t rows = 0;
  for (const FourBit& weight : weights) rows += weight.rows;
  expect_shape(output, {rows, weights.front().columns});
  dispatch(
      "dequantize", output, kAllInputs,
      [&] {
        for (int64_t first = 0; const FourBit& weight : weights) {
          dequantize_reference(weight, output.narrow(0, first, weight.rows));
          first += weight.rows;
        }
      },
      [&](kernels::Stream stream) {
        const bool in_packs = packable({output});
        std::vector<kernels::Dequantize> jobs;
        for (kernels::Matrix own = matrix(output); const FourBit& weight : weights) {
          own.rows = weight.rows;
          jobs.push_back(
              {.output = own,
               .packable = in_packs,
               .block_bits = std::countr_zero(static_cast<std::uint64_t>(weight.block_size)),
               .codes = weight.codes.const_data_ptr<uint8_t>(),
               .table = weight.table.const_data_ptr<float>(),
               .scales = weight.scales.const_data_ptr(),
               .group_maxima = floats_if_any(weight.group_maxima),
               .scale_table = floats_if_any(weight.scale_table),
               .offset = floats_if_any(weight.offset)});
          own.data =
              static_cast<std::byte*>(own.data) + own.rows * own.stride * output.element_size();
        }
        kernels::dequantize(jobs, stream);
      });
}

}  // namespace ftune::ops
