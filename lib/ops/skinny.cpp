#include "ops/skinny.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "kernels/skinny.hpp"
#include "ops/cpu_matmul.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

using kernels::WeightFormat;
using std::int64_t;

WeightFormat format_of(const SkinnyWeights& weights) {
  if (weights.packed) return WeightFormat::four_bit;
  return weights.fp8_scale.defined() ? WeightFormat::fp8 : WeightFormat::dense;
}

int64_t outputs_of(const SkinnyLayer& layer) {
  int64_t outputs = 0;
  for (const SkinnyPart& part : layer.parts) outputs += part.outputs;
  return outputs;
}

// In fp32. Four-bit weights are rounded to `type` first, as they are for training.
Tensor weights_of(const SkinnyLayer& layer, int64_t run, const at::TensorOptions& options) {
  const SkinnyWeights& weights = layer.weights;
  if (!weights.packed) {
    const Tensor matrix = weights.matrices[run].to(at::kFloat);
    return weights.fp8_scale.defined() ? matrix.mul_(weights.fp8_scale) : matrix;
  }
  const auto own =
      std::span(weights.packed->list).subspan(run * layer.parts.size(), layer.parts.size());
  const Tensor matrix = at::empty({outputs_of(layer), own.front().columns}, options);
  dequantize(own, matrix);
  return matrix.to(at::kFloat);
}

Tensor reference(const SkinnyInput& input, Tile rows, const SkinnyLayer& layer, int64_t run) {
  const Tensor x = rows.of(input.values).to(at::kFloat);
  const Fp8 codes = input.codes.rows(rows);
  const Tensor y = x.new_empty({rows.rows, outputs_of(layer)});
  plain_matmul(y, codes.defined() ? codes.codes.to(at::kFloat) * codes.scales.unsqueeze(1) : x,
               weights_of(layer, run, input.values.options()).t());
  for (Tile own; const SkinnyPart& part : layer.parts) {
    own = {own.first + own.rows, part.outputs};
    if (part.ranks.rows == 0) continue;
    const Tensor u = x.mm(part.ranks.of(layer.a[run]).to(at::kFloat).t()) * part.lora_scale;
    const Tensor b = part.ranks.columns_of(own.of(layer.b[run]));
    own.columns_of(y).addmm_(u.to(b.dtype()).to(at::kFloat), b.to(at::kFloat).t());
  }
  if (layer.biases.defined()) y.add_(layer.biases[run]);
  return y.mul_(layer.scale);
}

void run_reference(const Tensor& output, const SkinnyInput& input, const SkinnyLayer& layer,
                   std::optional<Activation> activation) {
  const std::vector<int64_t> whole{output.size(0)};
  const Tensor ends = input.ends.defined() ? input.ends.cpu() : upload(whole, at::kCPU);
  Tile rows;
  for (int64_t run = 0; run < ends.size(0); ++run) {
    rows.first += rows.rows;
    rows.rows = ends.const_data_ptr<int64_t>()[run] - rows.first;
    if (rows.rows == 0) continue;
    const Tensor y = reference(input, rows, layer, run);
    rows.of(output).copy_(activation ? gate_reference(*activation, y.to(input.values.dtype())) : y);
  }
}

bool kernel_fits(const FourBit& part) {
  return part.columns % kernels::kFourBitUnit == 0 &&
         (part.nested() || part.block_size >= kernels::kFourBitUnit) &&
         part.rows * part.columns <= std::numeric_limits<std::uint32_t>::max();
}

bool has_whole_packs(const Tensor& matrices) {
  const int64_t pack = 16 / matrices.element_size();
  return matrices.size(2) % pack == 0 && matrices.stride(1) % pack == 0 &&
         matrices.storage_offset() % pack == 0;
}

kernels::Matrices for_kernel(const Tensor& matrices) {
  if (!matrices.defined()) return {};
  return {matrices.const_data_ptr(), matrices.stride(-2) * matrices.element_size(),
          matrices.stride(0) * matrices.element_size()};
}

void look_up(const PackedParts& parts, [[maybe_unused]] at::Device device) {
  std::vector<kernels::PackedPart> all;
  std::vector<Tensor> tables;
  for (const FourBit& part : parts.list) {
    all.push_back({.codes = part.codes.const_data_ptr<std::uint8_t>(),
                   .table = part.table.const_data_ptr<float>(),
                   .scales = part.scales.const_data_ptr(),
                   .group_maxima = floats_if_any(part.group_maxima),
                   .scale_table = floats_if_any(part.scale_table),
                   .offset = floats_if_any(part.offset),
                   .block_bits = std::countr_zero(static_cast<std::uint64_t>(part.block_size))});
    if constexpr (kWithCuda) {
      if (compute_capability(device) == 90) kernels::map_codes(all.back(), part.rows, part.columns);
    }
    tables.push_back(part.table);
  }
  parts.addresses = upload(std::as_bytes(std::span(all)), at::kByte, device);
  parts.have_one_table = (at::stack(tables) == tables.front()).all().item<bool>();
}

kernels::SkinnyShape shape_of(const SkinnyInput& input, const SkinnyLayer& layer) {
  kernels::SkinnyShape shape{
      .format = format_of(layer.weights),
      .rows = static_cast<int>(input.values.size(0)),
      .inputs = static_cast<int>(input.values.size(1)),
      .runs = static_cast<int>(input.ends.defined() ? input.ends.size(0) : 0),
      .ranks = static_cast<int>(layer.a.defined() ? layer.a.size(1) : 0)};
  const std::size_t parts = std::min(layer.parts.size(), std::size(shape.parts));
  std::ranges::transform(
      std::span(layer.parts).first(parts), std::begin(shape.parts), [](const SkinnyPart& part) {
        return kernels::SkinnyPart{
            static_cast<int>(part.outputs), static_cast<int>(part.ranks.first),
            static_cast<int>(part.ranks.rows), static_cast<float>(part.lora_scale)};
      });
  return shape;
}

}  // namespace

bool has_skinny_kernel(const SkinnyLayer& layer, at::ScalarType type) {
  const SkinnyWeights& weights = layer.weights;
  if (type == at::kFloat || layer.parts.size() > kernels::kMostSkinnyParts) return false;
  if (weights.packed) return std::ranges::all_of(weights.packed->list, kernel_fits);
  return weights.matrices.defined() && has_whole_packs(weights.matrices);
}

bool can_gate(const SkinnyLayer& layer, Activation activation) {
  return layer.parts.size() == 2 && is_gated(activation) &&
         activation != Activation::clamped_swiglu;
}

void skinny_matmul(const Tensor& output, const SkinnyInput& input, const SkinnyLayer& layer,
                   std::optional<Activation> gate) {
  const Tensor& values = input.values;
  const int64_t outputs = outputs_of(layer);
  expect_shape(output, {values.size(0), gate ? outputs / 2 : outputs});
  const kernels::SkinnyShape shape = shape_of(input, layer);
  const Tensor workspace = scratch({kernels::SkinnyTiling(shape).workspace_bytes(shape.inputs)},
                                   values.options().dtype(at::kByte));
  const int64_t floats = 2 * (outputs + shape.ranks) * (values.size(1) + shape.ranks) +
                         6 * values.size(0) * (values.size(1) + outputs + shape.ranks);
  dispatch(
      "skinny_matmul", values,
      {has_skinny_kernel(layer, values.scalar_type()) && packable({values}),
       floats * int64_t{sizeof(float)}},
      [&] { run_reference(output, input, layer, gate); },
      [&](kernels::Stream stream) {
        const SkinnyWeights& weights = layer.weights;
        const PackedParts* const packed = weights.packed.get();
        if (packed != nullptr && !packed->addresses.defined()) look_up(*packed, values.device());
        kernels::SkinnyMatmul job{
            .input = matrix(values),
            .codes = matrix(input.codes),
            .ends = input.ends.defined() ? input.ends.const_data_ptr<int64_t>() : nullptr,
            .weights = for_kernel(weights.matrices),
            .weight_scale = floats_if_any(weights.fp8_scale),
            .packed = packed != nullptr ? static_cast<const kernels::PackedPart*>(
                                              packed->addresses.const_data_ptr())
                                        : nullptr,
            .has_one_table = packed != nullptr && packed->have_one_table,
            .a = for_kernel(layer.a),
            .b = for_kernel(layer.b),
            .biases = for_kernel(layer.biases),
            .scale = static_cast<float>(layer.scale),
            .gated = gate.has_value(),
            .activation = gate.value_or(Activation::silu),
            .output = matrix(output),
            .workspace = workspace.data_ptr()};
        static_cast<kernels::SkinnyShape&>(job) = shape;
        kernels::skinny_matmul(job, compute_capability(values.device()), stream);
      });
}

}  // namespace ftune::ops
