// The ops of vision towers, and M-RoPE. Their attention is in attention_cases_test.cpp.
#include <catch2/catch_template_test_macros.hpp>
#include <fmt/format.h>

#include "ops/axial_rope.hpp"
#include "ops/blend_rows.hpp"
#include "ops/elementwise.hpp"
#include "ops/layer_norm.hpp"
#include "ops/matmul.hpp"
#include "ops/rope.hpp"
#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

Tensor draw_heads(Inputs& in, int64_t rows, int64_t heads, int64_t size) {
  return in.matrix(rows, heads * size).unflatten(1, {heads, size});
}

Tensor draw_floats(Inputs& in, int64_t size) { return in.vector(size).to(at::kFloat); }

ops::LayerNorm draw_layer_norm(Inputs& in, int64_t width, bool weight_trained, bool bias_trained) {
  const auto draw = [&](bool trained) {
    return Parameter{.value = in.vector(width),
                     .gradient = trained ? in.accumulator({width}) : Tensor()};
  };
  return {draw(weight_trained), draw(bias_trained), 1e-2};
}

Case layer_norm(int64_t rows, int64_t width, bool branch, bool weight_trained, bool bias_trained) {
  return {fmt::format("layer norm {}x{} branch={} trained={},{}", rows, width, branch,
                      weight_trained, bias_trained),
          [=](Inputs& in) -> Run {
            return
                [x = in.matrix(rows, width).abs_(), b = branch ? in.matrix(rows, width) : Tensor(),
                 norm = draw_layer_norm(in, width, weight_trained, bias_trained),
                 y = in.output(rows, width), dy = in.matrix(rows, width),
                 dx = in.matrix(rows, width)] {
                  const Tensor sum = ops::add_layer_norm(x, b, norm, y);
                  ops::add_layer_norm_backward(sum, norm, dy, dx);
                  return Results{{"sum", sum},
                                 {"y", y},
                                 {"dx", dx},
                                 {"dw", norm.weight.gradient},
                                 {"db", norm.bias.gradient}};
                };
          }};
}

// In fp16, the stream is in fp32 and beyond that type's range.
Case wide_layer_norm(int64_t rows, int64_t width) {
  return {fmt::format("layer norm {}x{} of a wide stream", rows, width), [=](Inputs& in) -> Run {
            const auto wide = [&] {
              const Tensor drawn = in.matrix(rows, width);
              return drawn.scalar_type() == at::kHalf ? drawn.to(at::kFloat) : drawn;
            };
            return [x = wide().mul_(1 << 17), b = in.matrix(rows, width, 1 << 15),
                    norm = draw_layer_norm(in, width, true, true), y = in.output(rows, width),
                    dy = in.matrix(rows, width, 1 << 14), dx = wide().div_(1 << 4)] {
              const Tensor sum = ops::add_layer_norm(x, b, norm, y);
              ops::add_layer_norm_backward(sum, norm, dy, dx);
              return Results{{"sum", sum}, {"y", y}, {"dx", dx}, {"dw", norm.weight.gradient}};
            };
          }};
}

Case elementwise(int64_t rows, int64_t width, double bound) {
  return {fmt::format("elementwise {}x{} within {}", rows, width, bound), [=](Inputs& in) -> Run {
            const Tensor x = in.matrix(rows, width, bound);
            const Tensor dy = in.matrix(rows, width);
            const Tensor most = x[0][0].abs().to(at::kFloat).view({1});
            const ops::Bounds bounds{-most, most};
            const ops::Standardization by{3, draw_floats(in, width), draw_floats(in, width)};
            Results results;
            for (const char* name : {"gelu", "d gelu", "tanh gelu", "d tanh gelu", "clamp",
                                     "d clamp", "standardize", "d standardize"})
              results.push_back({name, in.output(rows, width)});
            return [=] {
              ops::gelu(x, false, results[0].tensor);
              ops::gelu_backward(x, false, dy, results[1].tensor);
              ops::gelu(results[2].tensor.copy_(x), true, results[2].tensor);
              ops::gelu_backward(x, true, results[3].tensor.copy_(dy), results[3].tensor);
              ops::clamp(x, bounds, results[4].tensor);
              ops::clamp_backward(x, bounds, dy, results[5].tensor);
              ops::standardize(x, by, results[6].tensor);
              ops::standardize_backward(by, dy, results[7].tensor);
              return results;
            };
          }};
}

ops::AxialRotation draw_axial(Inputs& in, int64_t rows, int64_t size, int64_t parts) {
  return {in.integers(2 * rows, 500).view({2, rows}), in.integers(size / 2, 2),
          draw_floats(in, size / 2).abs(), parts};
}

Case axial_rope(int64_t rows, int64_t heads, int64_t size, int64_t parts) {
  return {fmt::format("axial rope {}x{}x{} in {} parts", rows, heads, size, parts),
          [=](Inputs& in) -> Run {
            return [rotation = draw_axial(in, rows, size, parts),
                    x = draw_heads(in, rows, heads, size), dx = draw_heads(in, rows, heads, size),
                    y = in.output(rows, heads * size).unflatten(1, {heads, size})] {
              ops::axial_rope(x, rotation, y);
              ops::axial_rope_backward(dx, rotation);
              return Results{{"y", y}, {"dx", dx}};
            };
          }};
}

ops::Rotation draw_m_rope(Inputs& in, int64_t rows, int64_t size, int64_t pairs, bool normed) {
  return {in.integers(3 * rows, 131'072).view({3, rows}), draw_floats(in, pairs).abs(),
          normed ? ops::Norm{in.vector(size), in.accumulator({size}), 1e-2, 1} : ops::Norm(), 1.25,
          in.integers(pairs, 3)};
}

Case m_rope(int64_t rows, int64_t heads, int64_t size, int64_t pairs, bool normed) {
  return {fmt::format("m-rope {}x{}x{} on {} pairs normed={}", rows, heads, size, pairs, normed),
          [=](Inputs& in) -> Run {
            return [rotation = draw_m_rope(in, rows, size, pairs, normed),
                    x = draw_heads(in, rows, heads, size), dx = draw_heads(in, rows, heads, size)] {
              const Tensor y = ops::rope(x, rotation);
              ops::rope_backward(x, rotation, dx, dx);
              return Results{{"y", y}, {"dx", dx}, {"dw", rotation.norm.weight_gradient}};
            };
          }};
}

Case blend_rows(int64_t rows, int64_t width, int64_t terms) {
  constexpr int64_t kTable = 50;
  return {fmt::format("blend rows {}x{} terms={}", rows, width, terms), [=](Inputs& in) -> Run {
            const ops::RowBlend blend{in.integers(terms * rows, kTable).view({terms, rows}),
                                      draw_floats(in, terms * rows).view({terms, rows})};
            return [blend, x = in.matrix(rows, width), table = in.matrix(kTable, width),
                    dw = in.accumulator({kTable, width})] {
              ops::blend_rows_backward(x, blend, dw);
              return Results{{"y", ops::blend_rows(x, table, blend)}, {"dw", dw}};
            };
          }};
}

Case biased_matmul(int64_t rows, int64_t inner, int64_t columns) {
  return {fmt::format("biased matmul {}x{}x{}", rows, inner, columns), [=](Inputs& in) -> Run {
            return [x = in.matrix(rows, inner), w = in.matrix(columns, inner),
                    transposed = in.matrix(inner, columns), bias = in.vector(columns) * 4,
                    addend = in.matrix(rows, columns, 4).contiguous(), y = in.output(rows, columns),
                    z = in.output(rows, columns), onto = in.matrix(rows, columns, 4)] {
              ops::biased_matmul(y, x, w.t(), bias);
              ops::biased_matmul(z, x, transposed, bias, addend);
              ops::biased_matmul(onto, x, w.t(), {}, onto);
              return Results{{"y", y}, {"transposed", z}, {"in place", onto}};
            };
          }};
}

Case gelu_matmul(int64_t rows, int64_t inner, int64_t columns) {
  return {fmt::format("gelu matmul {}x{}x{}", rows, inner, columns), [=](Inputs& in) -> Run {
            return [x = in.matrix(rows, inner, 0.25).contiguous(),
                    w = in.matrix(columns, inner).contiguous(), bias = in.vector(columns),
                    y = in.output(rows, columns).contiguous()] {
              ops::gelu_matmul(y, x, w.t(), bias);
              return Results{{"y", y}};
            };
          }};
}

// For timing: one step of a frozen tower's block, for 3,136 patches of width 1,024.
constexpr int64_t kPatches = 3136;
constexpr int64_t kWidth = 1024;

Case frozen_layer_norm() {
  return {"frozen tower: layer norm", [](Inputs& in) -> Run {
            return [x = in.matrix(kPatches, kWidth), b = in.matrix(kPatches, kWidth),
                    norm = draw_layer_norm(in, kWidth, false, false),
                    y = in.output(kPatches, kWidth)] {
              return Results{{"sum", ops::add_layer_norm(x, b, norm, y)}};
            };
          }};
}

Case frozen_gelu() {
  return {"frozen tower: gelu", [](Inputs& in) -> Run {
            return [x = in.matrix(kPatches, 4 * kWidth).contiguous()] {
              ops::gelu(x, true, x);
              return Results{{"y", x}};
            };
          }};
}

Case frozen_rope() {
  return {"frozen tower: axial rope", [](Inputs& in) -> Run {
            return
                [rotation = draw_axial(in, kPatches, 64, 1), x = draw_heads(in, kPatches, 32, 64)] {
                  ops::axial_rope(x, rotation, x);
                  return Results{{"y", x}};
                };
          }};
}

Case frozen_product(int64_t inputs, int64_t outputs) {
  return {fmt::format("frozen tower: {} to {}", inputs, outputs), [=](Inputs& in) -> Run {
            return [x = in.matrix(kPatches, inputs).contiguous(),
                    w = in.matrix(outputs, inputs).contiguous(), bias = in.vector(outputs),
                    y = in.matrix(kPatches, outputs).contiguous(), adds = outputs == kWidth] {
              ops::biased_matmul(y, x, w.t(), bias, adds ? y : Tensor());
              return Results{{"y", y}};
            };
          }};
}

const Cases cases(
    {.awkward =
         {
             {{{"add_layer_norm", takes::kernel}},
              {
                  layer_norm(1, 8, true, true, true),
                  layer_norm(31, 1152, false, true, false),
                  layer_norm(33, 1024, true, false, false),
                  layer_norm(2100, 64, true, false, true),
                  layer_norm(2100, 72, true, true, true),
                  layer_norm(3, 16384, true, true, true),
                  wide_layer_norm(33, 4608),
              }},
             {{{"add_layer_norm", takes::reference}}, {layer_norm(700, 333, true, true, true)}},
             {{{"gelu", takes::kernel}, {"clamp", takes::kernel}, {"standardize", takes::kernel}},
              {elementwise(1, 8, 4), elementwise(33, 4304, 4), elementwise(31, 64, 200)}},
             {{{"gelu", takes::reference},
               {"clamp", takes::reference},
               {"standardize", takes::reference}},
              {elementwise(700, 333, 4)}},
             {{{"axial_rope", takes::kernel}},
              {
                  axial_rope(1, 1, 8, 2),
                  axial_rope(33, 32, 64, 1),
                  axial_rope(33, 24, 64, 2),
                  axial_rope(31, 32, 72, 1),
                  axial_rope(31, 32, 72, 2),
                  axial_rope(2100, 4, 12, 2),
                  axial_rope(5, 3, 512, 1),
              }},
             {{{"axial_rope", takes::reference}}, {axial_rope(2100, 3, 20, 1)}},
             {{{"rope", takes::kernel}},
              {m_rope(1, 1, 16, 8, false), m_rope(33, 5, 256, 32, true),
               m_rope(2100, 3, 128, 64, true)}},
             {{{"rope", takes::reference}}, {m_rope(2100, 5, 20, 6, true)}},
             {{{"blend_rows", takes::kernel}},
              {blend_rows(1, 8, 4), blend_rows(33, 1152, 1), blend_rows(700, 72, 4)}},
             {{{"blend_rows", takes::reference}, {"add_rows", takes::reference}},
              {blend_rows(700, 333, 2)}},
             {{{"biased_matmul", takes::kernel}},
              {biased_matmul(1, 8, 8), biased_matmul(33, 4304, 72), biased_matmul(2100, 64, 1032)}},
             {{{"biased_matmul", takes::kernel}},
              {gelu_matmul(1, 8, 8), gelu_matmul(33, 72, 4304)}},
             {{{"matmul", takes::kernel}}, {biased_matmul(31, 588, 7)}},
         },
     .large = {
         frozen_layer_norm(),
         frozen_gelu(),
         frozen_rope(),
         frozen_product(kWidth, 3 * kWidth),
         frozen_product(kWidth, kWidth),
         frozen_product(kWidth, 4 * kWidth),
         gelu_matmul(kPatches, kWidth, 4 * kWidth),
         frozen_product(4 * kWidth, kWidth),
         layer_norm(kPatches, kWidth, true, true, true),
         m_rope(8192, 16, 256, 32, true),
     }});

}  // namespace

TEMPLATE_TEST_CASE("M-RoPE gives a token with one position on all axes the bits of RoPE", "", Cpu,
                   Gpu) {
  constexpr int64_t kRows = 33;
  Inputs in(TestType::open(Precision::automatic));
  ops::Rotation by_axis = draw_m_rope(in, kRows, 256, 32, true);
  by_axis.norm.weight_gradient = Tensor();
  const ops::Rotation plain{by_axis.positions[0], by_axis.frequencies, by_axis.norm,
                            by_axis.amplitude};
  by_axis.positions = plain.positions.repeat({3, 1});
  const Tensor x = draw_heads(in, kRows, 5, 256);
  const Tensor dy = draw_heads(in, kRows, 5, 256);
  const auto gradient = [&](const ops::Rotation& rotation) {
    Tensor dx = dy.clone();
    ops::rope_backward(x, rotation, dy, dx);
    return dx;
  };
  CHECK(ops::rope(x, by_axis).equal(ops::rope(x, plain)));
  CHECK(gradient(by_axis).equal(gradient(plain)));
}

TEMPLATE_TEST_CASE("a row of a tower's product has the same bits among any others", "", Gpu) {
  Inputs in(TestType::open(Precision::automatic));
  const Tensor x = in.matrix(13'000, 4096, 0.25).contiguous();
  const Tensor w = in.matrix(1024, 4096).contiguous();
  const Tensor bias = in.vector(1024);
  const auto products = [&](Tile rows) {
    Tensor both = x.new_empty({2, rows.rows, 1024});
    ops::gelu_matmul(both[0], rows.of(x), w.t(), bias);
    ops::biased_matmul(both[1], rows.of(x), w.t(), bias, both[0]);
    return both;
  };
  const Tensor all = products({0, x.size(0)});
  for (const Tile rows : {Tile{7, 1}, Tile{100, 36}, Tile{3136, 3136}})
    CHECK(products(rows).equal(all.narrow(1, rows.first, rows.rows)));
}

}  // namespace ftune
