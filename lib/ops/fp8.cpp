#include "ops/fp8.hpp"

#include <cmath>

#include <ATen/ops/_scaled_mm.h>

#include "ops/dispatch.hpp"
#include "ops/matmul.hpp"

namespace ftune::ops {
namespace {

// Up to here, reading the weights takes longer than multiplying by them.
constexpr std::int64_t kFewTokens = 64;
// The reference widens this many rows of each factor at a time.
constexpr std::int64_t kPieceRows = 2048;

CodePath path_for(const Tensor& output, const Fp8& input, const Fp8& weight, const LoraTerm& thin) {
  if (output.scalar_type() == at::kFloat || !packable(input) || !packable(weight) ||
      !packable({output, thin.input, thin.weight}))
    return CodePath::reference;
  if (output.size(0) <= kFewTokens) return CodePath::few_rows;
  const int capability = compute_capability(output.device());
  if (capability == 90) return CodePath::hopper;
  const bool suits_libtorch = output.scalar_type() == at::kBFloat16 && output.is_contiguous() &&
                              output.size(1) % kernels::kFp8Pack == 0;
  return capability >= 89 && suits_libtorch ? CodePath::libtorch : CodePath::reference;
}

Tensor scratch_piece(const Fp8& factor, const at::TensorOptions& options) {
  return scratch({std::min(factor.codes.size(0), kPieceRows), factor.codes.size(1)}, options);
}

// Calls `visit` with each piece of `factor`, widened into `room`.
void for_each_piece(const Fp8& factor, const Tensor& room,
                    const std::function<void(Tile, const Tensor&)>& visit) {
  for_each_tile(factor.codes.size(0), kPieceRows, [&](Tile tile) {
    const Tensor piece = room.narrow(0, 0, tile.rows);
    dequantize(factor.rows(tile), piece);
    visit(tile, piece);
  });
}

}  // namespace

bool packable(const Fp8& matrix) {
  return !matrix.defined() || matrix.codes.size(1) % kernels::kFp8Pack == 0;
}

kernels::Fp8 matrix(const Fp8& matrix) {
  if (!matrix.defined()) return {};
  return {.codes = static_cast<std::uint8_t*>(matrix.codes.data_ptr()),
          .scales = matrix.scales.data_ptr<float>(),
          .rows = matrix.codes.size(0),
          .columns = matrix.codes.size(1),
          .stride = matrix.codes.stride(0),
          .scale_stride = matrix.scales.size(0) > 1 ? 1 : 0};
}

Fp8 scratch_fp8(std::int64_t rows, std::int64_t columns, at::Device device) {
  return {scratch({rows, columns}, at::dtype(at::kFloat8_e4m3fn).device(device)),
          scratch({rows}, at::dtype(at::kFloat).device(device))};
}

// The largest code is 448, or 0.875 · 2⁹.
Tensor fp8_weight_scale(const Tensor& largest) {
  const Tensor bounded = largest.to(at::kFloat).clamp_min(kernels::kLeastLargest);
  const Tensor fraction = std::get<0>(bounded.frexp());
  return (bounded / 512 / fraction * (1 + (fraction > 0.875)))
      .masked_fill_(~bounded.isfinite(), NAN);
}

void quantize_rows(const Tensor& source, const Fp8& into) {
  if (!into.defined()) return;
  expect_shape(into.codes, source.sizes());
  expect_shape(into.scales, {source.size(0)});
  dispatch(
      "quantize_rows", source, {packable({source}) && packable(into), fp32_copies(2, source)},
      [&] {
        const Tensor largest = source.abs().amax(1).to(at::kFloat);
        into.scales.copy_(largest.clamp_min(kernels::kLeastLargest) * (1 / kernels::kLargestCode))
            .masked_fill_(~largest.isfinite(), NAN);
        into.codes.copy_(source * into.scales.reciprocal().unsqueeze(1));
      },
      [&](kernels::Stream stream) {
        kernels::quantize_rows(matrix(source), matrix(into), stream);
      });
}

void dequantize(const Fp8& source, const Tensor& output) {
  expect_shape(output, source.codes.sizes());
  dispatch(
      "dequantize", output, {packable({output}) && packable(source), 0},
      [&] { output.copy_(source.codes).mul_(source.scales.unsqueeze(1)); },
      [&](kernels::Stream stream) { kernels::dequantize(matrix(source), matrix(output), stream); });
}

Fp8 transposed(const Fp8& weight) {
  expect_shape(weight.scales, {1});
  const Tensor& codes = weight.codes;
  Fp8 turned{scratch({codes.size(1), codes.size(0)}, codes.options()), weight.scales};
  dispatch(
      "transpose", codes, {packable(weight) && packable(turned), 0},
      [&] { turned.codes.view(at::kByte).copy_(codes.view(at::kByte).t()); },
      [&](kernels::Stream stream) { kernels::transpose(matrix(weight), matrix(turned), stream); });
  return turned;
}

void fp8_product(const Tensor& output, const Fp8& input, const Fp8& weight, const LoraTerm& thin,
                 double scale) {
  expect_shape(input.codes, {output.size(0), weight.codes.size(1)});
  expect_shape(weight.codes, {output.size(1), input.codes.size(1)});
  expect_shape(input.scales, {output.size(0)});
  expect_shape(weight.scales, {1});
  if (thin.input.defined()) {
    expect_shape(thin.input, {output.size(0), thin.weight.size(1)});
    expect_shape(thin.weight, {output.size(1), thin.input.size(1)});
  }
  const Tensor input_room = scratch_piece(input, output.options());
  const Tensor weight_room = scratch_piece(weight, output.options());
  const Tensor by_output = scratch({1, output.size(1)}, weight.scales.options());
  const auto add_thin = [&] {
    if (thin.input.defined()) {
      matmul(output, thin.input, thin.weight.t(), {.scale = scale, .keep = 1});
    }
  };

  const CodePath path = path_for(output, input, weight, thin);
  dispatch(
      "fp8_product", output, {path != CodePath::reference, 0},
      [&] {
        for_each_piece(input, input_room, [&](Tile tokens, const Tensor& x) {
          for_each_piece(weight, weight_room, [&](Tile outputs, const Tensor& w) {
            matmul(tokens.of(output).narrow(1, outputs.first, outputs.rows), x, w.t(), {scale});
          });
        });
        add_thin();
      },
      [&](kernels::Stream stream) {
        const kernels::Fp8Product job{.input = matrix(input),
                                      .weight = matrix(weight),
                                      .thin_input = matrix(thin.input),
                                      .thin_weight = matrix(thin.weight),
                                      .scale = static_cast<float>(scale),
                                      .output = matrix(output)};
        if (path == CodePath::hopper) {
          kernels::fp8_product_on_hopper(job, stream);
        } else if (path == CodePath::few_rows) {
          kernels::fp8_product_of_few(job, compute_capability(output.device()), stream);
        } else {
          Tensor result = output;
          at::_scaled_mm_out(result, input.codes, weight.codes.t(), input.scales.unsqueeze(1),
                             by_output.copy_(weight.scales * scale), /*bias=*/{},
                             /*scale_result=*/{}, at::kBFloat16, /*use_fast_accum=*/true);
          add_thin();
        }
        kernels::path_taken = path;
      });
}

}  // namespace ftune::ops
