#include <numeric>

#include <fmt/ranges.h>

#include "kernels/skinny.hpp"
#include "ops/rows.hpp"
#include "ops/skinny.hpp"
#include "tensor/device.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;
using Sizes = std::vector<int64_t>;
using enum kernels::WeightFormat;

struct SkinnySetting {
  kernels::WeightFormat format;
  Sizes rows;  // Of each run. With one, the product isn't grouped.
  int64_t inputs;
  Sizes outputs;
  Sizes ranks;  // Of the first parts. The parts of several runs share one adapter.
  bool gated = false;
  bool biased = false;
  int64_t block_size = 64;
  ops::Scales scales = ops::Scales::nested;
  bool has_one_table = true;

  int64_t runs() const { return std::ssize(rows); }
  int64_t width() const { return std::reduce(outputs.begin(), outputs.end()); }
};

// Of random codes and tables.
ops::FourBit draw_four_bit(Inputs& in, int64_t rows, const SkinnySetting& setting) {
  ops::FourBit weight = ops::empty_four_bit(rows, setting.inputs, setting.block_size,
                                            setting.scales, in.options().device());
  for (const Tensor& part : {weight.codes, weight.table, weight.scales, weight.group_maxima,
                             weight.scale_table, weight.offset}) {
    if (!part.defined()) continue;
    part.view(-1).copy_(part.is_floating_point() ? in.vector(part.numel())
                                                 : in.integers(part.numel(), 256));
  }
  return weight;
}

ops::SkinnyWeights draw_weights(Inputs& in, const SkinnySetting& setting) {
  if (setting.format == four_bit) {
    auto packed = std::make_shared<ops::PackedParts>();
    for (int64_t run = 0; run < setting.runs(); ++run) {
      for (const int64_t rows : setting.outputs)
        packed->list.push_back(draw_four_bit(in, rows, setting));
    }
    for (const ops::FourBit& part : packed->list) {
      if (setting.has_one_table) part.table.copy_(packed->list.front().table);
    }
    return {.packed = packed};
  }
  const Tensor matrices = in.matrix(setting.runs() * setting.width(), setting.inputs)
                              .unflatten(0, {setting.runs(), -1});
  if (setting.format == dense) return {matrices};
  return {matrices.to(at::kFloat8_e4m3fn), matrices.new_full({1}, 0.5, at::kFloat)};
}

ops::SkinnyLayer draw_layer(Inputs& in, const SkinnySetting& setting) {
  const int64_t runs = setting.runs();
  ops::SkinnyLayer layer{.weights = draw_weights(in, setting), .scale = 0.125};
  if (setting.biased) layer.biases = in.matrix(runs, setting.width(), 4);
  for (const int64_t outputs : setting.outputs) layer.parts.push_back({outputs});
  if (setting.ranks.empty()) return layer;

  const int64_t ranks = std::reduce(setting.ranks.begin(), setting.ranks.end());
  const Tensor b = in.matrix(runs * setting.width(), round_up(ranks, 8)).unflatten(0, {runs, -1});
  layer.a = in.matrix(runs * ranks, setting.inputs).unflatten(0, {runs, -1});
  layer.b = b.new_zeros(b.sizes());
  Tile outputs;
  Tile own;
  for (std::size_t i = 0; i < layer.parts.size(); ++i) {
    outputs = {outputs.first + outputs.rows, setting.outputs[i]};
    if (i < setting.ranks.size()) {
      own = {own.first + own.rows, setting.ranks[i]};
    } else if (runs == 1) {
      break;
    }
    layer.parts[i] = {outputs.rows, own, 0.25 / static_cast<double>(i + 1)};
    const auto block = [&](const Tensor& all) {
      return all.narrow(1, outputs.first, outputs.rows).narrow(2, own.first, own.rows);
    };
    block(layer.b).copy_(block(b));
  }
  return layer;
}

Case skinny(const SkinnySetting& setting) {
  return {
      fmt::format("skinny_matmul format={} {}x{}x{} ranks={} gated={} block={}",
                  fmt::underlying(setting.format), setting.rows, setting.inputs, setting.outputs,
                  setting.ranks, setting.gated, setting.block_size),
      [=](Inputs& in) -> Run {
        Sizes ends = setting.rows;
        std::partial_sum(ends.begin(), ends.end(), ends.begin());
        ops::SkinnyInput input{in.matrix(ends.back(), setting.inputs)};
        if (setting.runs() > 1) input.ends = upload(ends, in.options().device());
        if (setting.format == fp8) {
          input.codes = {input.values.to(at::kFloat8_e4m3fn).clone(at::MemoryFormat::Contiguous),
                         in.vector(ends.back()).to(at::kFloat)};
        }
        return [=, layer = draw_layer(in, setting),
                output = in.output(ends.back(), setting.width() / (setting.gated ? 2 : 1))] {
          ops::skinny_matmul(output, input, layer,
                             setting.gated ? std::optional(ops::Activation::silu) : std::nullopt);
          return Results{{"output", output}};
        };
      }};
}

Case transposed(int64_t rows, int64_t columns) {
  return {fmt::format("copy_transposed {}x{}", rows, columns), [=](Inputs& in) -> Run {
            return [from = in.matrix(rows, columns), to = in.output(columns, rows)] {
              ops::copy_transposed(to, from);
              return Results{{"to", to}};
            };
          }};
}

std::vector<Case> awkward_cases() {
  std::vector<Case> all;
  for (const kernels::WeightFormat format : {dense, fp8, four_bit}) {
    all.push_back(skinny({format, {1}, 64, {8}}));
    all.push_back(skinny({format, {7}, 2880, {200, 200}, {16, 16}, /*gated=*/true}));
    all.push_back(
        skinny({format, {31}, 576, {264, 33, 31, 8}, {5, 3, 70}, false, /*biased=*/true}));
    all.push_back(skinny({format, {33}, 2176, {300, 300}, {128, 200}, /*gated=*/true}));
    all.push_back(skinny({format, {150}, 1088, {1032}, {16}}));
  }
  Sizes routed;
  for (int64_t run = 0; run < 40; ++run) routed.push_back(run * run % 13 * (run % 3) / 2);
  for (const kernels::WeightFormat format : {dense, four_bit}) {
    all.push_back(skinny({format, routed, 192, {72, 72}, {5}, /*gated=*/true}));
    all.push_back(skinny({format, {0, 40, 1, 0}, 320, {264}, {16}, false, /*biased=*/true}));
    all.push_back(skinny({format, {130, 0, 3}, 128, {40}}));
  }
  all.push_back(skinny(
      {.format = four_bit, .rows = {3, 9}, .inputs = 2880, .outputs = {40}, .block_size = 32}));
  all.push_back(skinny({.format = four_bit,
                        .rows = {8},
                        .inputs = 1088,
                        .outputs = {40},
                        .block_size = 256,
                        .scales = ops::Scales::plain}));
  return all;
}

const Cases cases({.awkward = {{{{"skinny_matmul", takes::hopper_in_16_bits}}, awkward_cases()},
                               {{{"skinny_matmul", takes::kernel_in_16_bits}},
                                {skinny({.format = four_bit,
                                         .rows = {3, 9},
                                         .inputs = 192,
                                         .outputs = {40, 8},
                                         .has_one_table = false})}},
                               {{{"copy_transposed", takes::kernel_in_16_bits}},
                                {transposed(8, 8), transposed(520, 136)}},
                               {{{"skinny_matmul", takes::reference}},
                                {skinny({four_bit, {3}, 40, {8, 16}, {4}})}}},
                   .large = {
                       skinny({dense, {32}, 4096, {14336, 14336}, {16, 16}, /*gated=*/true}),
                       skinny({four_bit, {32}, 4096, {14336, 14336}, {16, 16}, /*gated=*/true}),
                       skinny({four_bit, {32}, 14336, {4096}, {16}})}});

}  // namespace
}  // namespace ftune
