#include <cmath>

#include <catch2/catch_template_test_macros.hpp>
#include <fmt/format.h>

#include "ops/four_bit.hpp"
#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

ops::FourBit quantized(const Tensor& source) {
  ops::FourBit weight = ops::empty_nf4(source.size(0), source.size(1), source.device());
  ops::quantize(weight, [&](Tile tile) { return tile.of(source); });
  return weight;
}

Results parts_of(const ops::FourBit& weight) {
  return {{"codes", weight.codes},
          {"scales", weight.scales},
          {"group maxima", weight.group_maxima},
          {"offset", weight.offset}};
}

Case quantize(int64_t rows, int64_t columns) {
  return {fmt::format("quantize {}x{}", rows, columns), [=](Inputs& in) -> Run {
            return [source = in.matrix(rows, columns)] { return parts_of(quantized(source)); };
          }};
}

// Of random codes and tables, so that it covers FP4 too.
Case dequantize(int64_t rows, int64_t columns, int64_t block_size, ops::Scales scales) {
  return {fmt::format("dequantize {}x{} block={} nested={}", rows, columns, block_size,
                      scales == ops::Scales::nested),
          [=](Inputs& in) -> Run {
            const ops::FourBit weight =
                ops::empty_four_bit(rows, columns, block_size, scales, in.options().device());
            for (const Tensor& part : {weight.codes, weight.table, weight.scales,
                                       weight.group_maxima, weight.scale_table, weight.offset}) {
              if (!part.defined()) continue;
              const int64_t count = part.numel();
              part.view(-1).copy_(part.is_floating_point() ? in.vector(count)
                                                           : in.integers(count, 256));
            }
            return [weight, output = in.output(rows, columns)] {
              ops::dequantize(weight, output);
              return Results{{"output", output}};
            };
          }};
}

const Cases cases({.awkward =
                       {
                           {{{"quantize", takes::kernel}},
                            {
                                quantize(1, 1),
                                quantize(31, 33),
                                quantize(33, 1032),
                            }},
                           {{{"dequantize", takes::kernel}},
                            {
                                dequantize(1, 1, 64, ops::Scales::nested),
                                dequantize(31, 33, 32, ops::Scales::plain),
                                dequantize(33, 577, 64, ops::Scales::nested),
                                dequantize(1, 8, 64, ops::Scales::plain),
                                dequantize(33, 1032, 64, ops::Scales::nested),
                                dequantize(31, 2056, 4096, ops::Scales::plain),
                            }},
                       },
                   .large = {
                       quantize(14336, 4096),
                       dequantize(14336, 4096, 64, ops::Scales::nested),
                       dequantize(4096, 4096, 64, ops::Scales::nested),
                   }});

}  // namespace

TEST_CASE("the CPU and a GPU give the same 4-bit codes and weights, across tiles") {
  const at::TensorOptions gpu = Gpu::open(Precision::bf16);
  for (const int64_t columns : {1031, 1032}) {
    const Tensor source = Inputs(at::kBFloat16).matrix(4201, columns).pow(3);
    const ops::FourBit on_cpu = quantized(source);
    const ops::FourBit on_gpu = quantized(source.to(gpu));
    for (std::size_t i = 0; const auto& [name, part, shard] : parts_of(on_gpu)) {
      INFO(name);
      CHECK(part.cpu().equal(parts_of(on_cpu)[i++].tensor));
    }
    const Tensor output = source.new_empty(source.sizes(), gpu);
    ops::dequantize(on_gpu, output);
    ops::dequantize(on_cpu, source);
    CHECK(output.cpu().equal(source));
  }
}

TEMPLATE_TEST_CASE("dequantizing writes only its slice, and a NaN doesn't hide", "", Cpu, Gpu) {
  Inputs inputs(TestType::open(Precision::bf16));
  const Tensor source = inputs.matrix(5, 72);
  const Tensor wide = inputs.output(7, 96).zero_();
  for (const int64_t column : {8, 3}) {
    const Tensor slice = wide.narrow(0, 1, 5).narrow(1, column, 72);
    ops::dequantize(quantized(source), slice);
    CHECK(relative_error(slice, source) < 0.12);
    slice.zero_();
    CHECK_FALSE(wide.any().item<bool>());
  }
  source[2][9].fill_(NAN);
  ops::dequantize(quantized(source), source);
  CHECK(source.isnan().all().item<bool>());
}

TEST_CASE("NF4 takes 4.127 bits a weight, which the meta device can tell") {
  const ops::FourBit weight = ops::empty_nf4(4096, 4096, at::kMeta);
  CHECK(weight.bytes() == 4096 * 2048 + 4096 * 64 + 4 * (1024 + 16 + 256 + 1));
  ops::dequantize(weight, weight.table.new_empty({4096, 4096}));
}

}  // namespace ftune
