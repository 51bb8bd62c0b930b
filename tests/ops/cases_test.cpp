#include "tests/ops/cases.hpp"

#include <cmath>

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include "ops/dropout.hpp"
#include "ops/gate.hpp"
#include "ops/loss.hpp"
#include "ops/matmul.hpp"
#include "ops/noise.hpp"
#include "ops/norm.hpp"
#include "ops/output_gate.hpp"
#include "ops/rope.hpp"
#include "ops/rows.hpp"
#include "tensor/device.hpp"

namespace ftune {

Tensor Inputs::output(std::int64_t rows, std::int64_t columns) const {
  return allocate_({rows, round_up(columns, 8) + 8}, options_).fill_(NAN).narrow(1, 0, columns);
}

Tensor Inputs::matrix(std::int64_t rows, std::int64_t columns, double bound) {
  const Tensor drawn = at::empty({rows, columns}, at::kBFloat16);
  key_ = key_.with("next");
  ops::fill_uniform(drawn, key_, bound);
  return output(rows, columns).copy_(drawn.to(at::kHalf));
}

Tensor Inputs::accumulator(at::IntArrayRef shape) {
  return matrix(1, c10::multiply_integers(shape), 0.01).to(at::kFloat).clone().view(shape);
}

Tensor Inputs::integers(std::int64_t count, std::int64_t bound) {
  key_ = key_.with("next");
  std::vector<std::int64_t> values(count);
  for (std::int64_t i = 0; i < count; ++i)
    values[i] = static_cast<std::int64_t>(key_.bits(i) % bound);
  values.front() = 0;
  values.back() = bound - 1;
  return upload(values, options_.device());
}

Cases::Cases(const Table& rows) {
  all().awkward.insert(all().awkward.end(), rows.awkward.begin(), rows.awkward.end());
  all().large.insert(all().large.end(), rows.large.begin(), rows.large.end());
}

Table& Cases::all() {
  static Table table;
  return table;
}

ops::CodePath takes::kernel(Card /*card*/) { return ops::CodePath::kernel; }

ops::CodePath takes::reference(Card /*card*/) { return ops::CodePath::reference; }

ops::CodePath takes::kernel_in_16_bits(Card card) {
  return card.type == at::kFloat ? reference(card) : kernel(card);
}

ops::CodePath takes::hopper_in_16_bits(Card card) {
  return card.type != at::kFloat && card.capability == 90 ? ops::CodePath::hopper
                                                          : kernel_in_16_bits(card);
}

namespace {

using std::int64_t;

ops::Norm draw_norm(Inputs& in, int64_t width, bool trained, double offset) {
  return {in.vector(width), trained ? in.accumulator({width}) : Tensor(), 1e-2, offset};
}

Case matmul(int64_t rows, int64_t inner, int64_t columns) {
  return {fmt::format("matmul {}x{}x{}", rows, inner, columns), [=](Inputs& in) -> Run {
            return [x = in.matrix(rows, inner), w = in.matrix(columns, inner),
                    y = in.output(rows, columns), dy = in.matrix(rows, columns),
                    dx = in.matrix(rows, inner), dw = in.accumulator({columns, inner})] {
              ops::matmul(y, x, w.t(), {.scale = 0.5});
              ops::matmul(dx, dy, w, {.keep = 2});
              ops::matmul(dw, dy.t(), x, {.keep = 1});
              return Results{{"y", y}, {"dx", dx}, {"dw", dw}};
            };
          }};
}

Case add_norm(int64_t rows, int64_t width, bool branch, bool trained, double offset = 0) {
  return {
      fmt::format("add_norm {}x{} branch={} trained={} offset={}", rows, width, branch, trained,
                  offset),
      [=](Inputs& in) -> Run {
        return [x = in.matrix(rows, width), b = branch ? in.matrix(rows, width) : Tensor(),
                norm = draw_norm(in, width, trained, offset), y = in.output(rows, width),
                dy = in.matrix(rows, width), dx = in.matrix(rows, width)] {
          const Tensor sum = ops::add_norm(x, b, norm, y);
          const Tensor again = ops::scratch_for(norm, sum);
          ops::add_norm_backward(sum, norm, dy, dx, again);
          return Results{
              {"sum", sum}, {"y", y}, {"y again", again}, {"dx", dx}, {"dw", norm.weight_gradient}};
        };
      }};
}

// In fp16, the stream is in fp32 and beyond that type's range.
Case wide_norm(int64_t rows, int64_t width) {
  return {
      fmt::format("add_norm {}x{} of a wide stream", rows, width), [=](Inputs& in) -> Run {
        const auto wide = [&] {
          const Tensor drawn = in.matrix(rows, width);
          return (drawn.scalar_type() == at::kHalf ? drawn.to(at::kFloat) : drawn).mul_(1 << 20);
        };
        return [x = wide(), b = wide(), z = wide(), norm = draw_norm(in, width, true, 1),
                y = in.output(rows, width), dy = in.matrix(rows, width, 1 << 14),
                wide_dy = wide().div_(1 << 6), dx = wide().div_(1 << 26)] {
          const Tensor sum = ops::add_norm(x, b, norm, y);
          ops::add_norm(x, {}, norm, z);
          const Tensor again = ops::scratch_for(norm, sum);
          ops::add_norm_backward(sum, norm, dy, dx, again);
          ops::add_norm_backward(sum, norm, wide_dy, dx);
          return Results{{"sum", sum},       {"y", y},   {"z", z},
                         {"y again", again}, {"dx", dx}, {"dw", norm.weight_gradient}};
        };
      }};
}

Case rope(int64_t rows, int64_t heads, int64_t size, bool normed, bool trained, double offset = 0) {
  return {fmt::format("rope {}x{}x{} normed={} trained={} offset={}", rows, heads, size, normed,
                      trained, offset),
          [=](Inputs& in) -> Run {
            const ops::Rotation rotation{
                in.integers(rows, 131'072), in.vector(size / 2).to(at::kFloat).abs(),
                normed ? draw_norm(in, size, trained, offset) : ops::Norm()};
            return [rotation, x = in.matrix(rows, heads * size).unflatten(1, {heads, size}),
                    dy = in.matrix(rows, heads * size).unflatten(1, {heads, size}),
                    dx = in.output(rows, heads * size).unflatten(1, {heads, size})] {
              const Tensor y = ops::rope(x, rotation);
              ops::rope_backward(x, rotation, dy, dx);
              return Results{{"y", y}, {"dx", dx}, {"dw", rotation.norm.weight_gradient}};
            };
          }};
}

// Each head of `pairs` is followed by another, which is left alone.
Tensor every_other_head(const Tensor& pairs, int64_t size) {
  return pairs.unflatten(1, {-1, 2, size}).select(2, 0);
}

Case partial_rope(int64_t rows, int64_t heads, int64_t size, int64_t rotated, bool normed) {
  return {fmt::format("rope {}x{}x{} on {} normed={}", rows, heads, size, rotated, normed),
          [=](Inputs& in) -> Run {
            const ops::Rotation rotation{in.integers(rows, 131'072),
                                         in.vector(rotated / 2).to(at::kFloat).abs(),
                                         normed ? draw_norm(in, size, true, 1) : ops::Norm(), 1.25};
            return [rotation, x = every_other_head(in.matrix(rows, 2 * heads * size), size),
                    dy = in.matrix(rows, heads * size).unflatten(1, {heads, size}),
                    dx = every_other_head(in.output(rows, 2 * heads * size), size)] {
              const Tensor y = ops::rope(x, rotation);
              ops::rope_backward(x, rotation, dy, dx);
              return Results{{"y", y}, {"dx", dx}, {"dw", rotation.norm.weight_gradient}};
            };
          }};
}

// With no pairs, it is only a norm.
Case normed_heads(int64_t rows, int64_t heads, int64_t size, int64_t pairs, int64_t norm_width) {
  return {
      fmt::format("rope {}x{}x{} on {} pairs, normed by {}", rows, heads, size, pairs, norm_width),
      [=](Inputs& in) -> Run {
        const ops::Rotation rotation{in.integers(rows, 131'072),
                                     in.vector(size / 2).to(at::kFloat).abs().narrow(0, 0, pairs),
                                     draw_norm(in, norm_width, true, 0)};
        return [rotation, x = in.matrix(rows, heads * size).unflatten(1, {heads, size}),
                dx = in.matrix(rows, heads * size).unflatten(1, {heads, size})] {
          const Tensor y = ops::rope(x, rotation);
          ops::rope_backward(x, rotation, dx, dx);
          return Results{{"y", y}, {"dx", dx}, {"dw", rotation.norm.weight_gradient}};
        };
      }};
}

Case scaled_sum(int64_t rows, int64_t width) {
  return {fmt::format("scaled sum {}x{}", rows, width), [=](Inputs& in) -> Run {
            return [a = in.matrix(rows, width), b = in.matrix(rows, width),
                    y = in.output(rows, width), factor = in.vector(1).to(at::kFloat)] {
              ops::scaled_sum(a, b, factor, y);
              ops::scaled_sum(a, b, {}, b);
              ops::scaled_sum(a, {}, factor, a);
              const Tensor wide = a.scalar_type() == at::kHalf ? a.to(at::kFloat) : a.clone();
              ops::scaled_sum(wide, b, {}, wide);
              ops::scaled_sum(wide, {}, factor, b);
              return Results{{"both", y}, {"through fp32", b}, {"scaled", a}};
            };
          }};
}

Case output_gate(int64_t rows, int64_t heads, int64_t size) {
  return {fmt::format("output gate {}x{}x{}", rows, heads, size), [=](Inputs& in) -> Run {
            const auto by_head = [&](const Tensor& flat) {
              return flat.unflatten(1, {heads, size});
            };
            return [x = by_head(in.matrix(rows, heads * size)),
                    gates = every_other_head(in.matrix(rows, 2 * heads * size, 6), size),
                    y = by_head(in.output(rows, heads * size)),
                    again = by_head(in.output(rows, heads * size)),
                    dx = by_head(in.matrix(rows, heads * size)),
                    dg = every_other_head(in.output(rows, 2 * heads * size), size)] {
              ops::output_gate(x, gates, y);
              ops::output_gate_backward(x, gates, {dx, dg}, again);
              return Results{{"y", y}, {"y again", again}, {"dx", dx}, {"dg", dg}};
            };
          }};
}

Case gate(int64_t rows, int64_t width, ops::Activation activation, double bound) {
  return {fmt::format("gate {}x{} activation={} within {}", rows, width,
                      fmt::underlying(activation), bound),
          [=](Inputs& in) -> Run {
            const int64_t inputs = ops::inputs_for_each(activation) * width;
            return [activation, x = in.matrix(rows, inputs, bound), y = in.output(rows, width),
                    dy = in.matrix(rows, width), dx = in.output(rows, inputs),
                    again = rows > 1 ? in.output(rows, width) : Tensor()] {
              ops::gate(activation, x, y);
              ops::gate_backward(activation, x, dy, dx, again);
              return Results{{"y", y}, {"y again", again}, {"dx", dx}};
            };
          }};
}

struct LossShape {
  int64_t targets;
  int64_t width;
  int64_t vocabulary;
  int64_t chunk;
  double scale = 1;
  double cap = 0;
};

Case loss(const LossShape& shape) {
  return {fmt::format("loss {}x{}x{} chunk={} scale={} cap={}", shape.targets, shape.width,
                      shape.vocabulary, shape.chunk, shape.scale, shape.cap),
          [=](Inputs& in) -> Run {
            const ops::OutputLayer layer{
                in.matrix(shape.vocabulary, shape.width, 4 / std::sqrt(shape.width)),
                in.accumulator({shape.vocabulary, shape.width}), shape.scale, shape.cap};
            return [=, hidden = in.matrix(shape.targets, shape.width),
                    dx = in.output(shape.targets, shape.width),
                    targets = in.integers(shape.targets, shape.vocabulary),
                    gradients = in.accumulator({shape.targets}) * 100] {
              const Tensor log_p = ops::score(dx.copy_(hidden), layer, targets, shape.chunk,
                                              [&](const Tensor& chunk, int64_t first) {
                                                return gradients.narrow(0, first, chunk.size(0));
                                              });
              return Results{{"log p", log_p}, {"dx", dx}, {"dw", layer.weight_gradient}};
            };
          }};
}

Case rows(int64_t count, int64_t width, int64_t table_rows) {
  return {fmt::format("rows {}x{} of {}", count, width, table_rows), [=](Inputs& in) -> Run {
            return [table = in.matrix(table_rows, width), indices = in.integers(count, table_rows),
                    dy = in.matrix(count, width), dw = in.accumulator({table_rows, width}),
                    copy = in.output(count, width)] {
              ops::add_rows(dw, indices, dy, 3);
              ops::copy_rows(copy, dy);
              return Results{
                  {"y", ops::gather_rows(table, indices, 3)}, {"dw", dw}, {"copy", copy}};
            };
          }};
}

Case noise(int64_t rows, int64_t width) {
  return {fmt::format("noise {}x{}", rows, width), [=](Inputs& in) -> Run {
            return [filled = in.output(rows, width), x = in.matrix(rows, width),
                    dropped = in.output(rows, width), keys = in.integers(rows, int64_t{1} << 62)] {
              ops::fill_uniform(filled, RandomKey(7), 0.3);
              const Tensor noisy = filled.clone();
              ops::add_noise(noisy, keys, keys.remainder(4).to(at::kFloat));
              ops::drop(dropped, x, {0.25, RandomKey(8), keys});
              ops::drop(dropped, x, {0.5, RandomKey(9), keys, /*format_1=*/true}, {2, 1});
              return Results{{"uniform", filled}, {"noisy", noisy}, {"dropped", dropped}};
            };
          }};
}

const Cases cases({.awkward =
                       {
                           {{{"matmul", takes::kernel}},
                            {
                                matmul(1, 8, 1),
                                matmul(31, 33, 7),
                                matmul(33, 576, 16),
                                matmul(2100, 64, 48),
                            }},
                           {{{"add_norm", takes::kernel}},
                            {
                                add_norm(1, 8, true, true),
                                add_norm(31, 576, false, true),
                                add_norm(33, 2560, true, false),
                                add_norm(2100, 64, true, true),
                                add_norm(3, 16384, true, true),
                                add_norm(33, 640, true, true, 1),
                                wide_norm(33, 2560),
                            }},
                           {{{"add_norm", takes::reference}},
                            {
                                add_norm(700, 333, true, true),
                            }},
                           {{{"rope", takes::kernel}},
                            {
                                rope(1, 1, 16, false, false),
                                rope(31, 9, 64, false, false),
                                rope(33, 3, 96, true, true),
                                rope(33, 32, 128, true, false),
                                rope(2100, 5, 32, true, true),
                                rope(5, 3, 512, true, true),
                                rope(33, 3, 96, true, true, 1),
                                partial_rope(33, 5, 256, 64, true),
                                partial_rope(31, 3, 128, 96, false),
                                partial_rope(2100, 2, 48, 16, true),
                                normed_heads(33, 3, 512, 0, 512),
                                normed_heads(33, 5, 128, 64, 640),
                            }},
                           {{{"rope", takes::reference}},
                            {
                                rope(2100, 5, 20, true, true),
                                rope(2100, 1, 120, false, false),
                            }},
                           {{{"gate", takes::kernel}},
                            {
                                gate(1, 8, ops::Activation::silu, 4),
                                gate(31, 1536, ops::Activation::silu, 200),
                                gate(33, 9728, ops::Activation::silu, 4),
                                gate(33, 1032, ops::Activation::gelu_tanh, 4),
                                gate(31, 64, ops::Activation::gelu_tanh, 200),
                                gate(33, 1856, ops::Activation::relu_squared, 4),
                                gate(1, 8, ops::Activation::clamped_swiglu, 4),
                                gate(33, 2880, ops::Activation::clamped_swiglu, 12),
                            }},
                           {{{"gate", takes::reference}},
                            {
                                gate(700, 333, ops::Activation::silu, 4),
                                gate(700, 333, ops::Activation::relu_squared, 4),
                                gate(700, 333, ops::Activation::clamped_swiglu, 12),
                            }},
                           {{{"scaled_sum", takes::kernel}},
                            {scaled_sum(1, 8), scaled_sum(33, 2568)}},
                           {{{"scaled_sum", takes::reference}}, {scaled_sum(700, 333)}},
                           {{{"output_gate", takes::kernel}},
                            {
                                output_gate(1, 1, 8),
                                output_gate(33, 5, 256),
                            }},
                           {{{"output_gate", takes::reference}},
                            {
                                output_gate(700, 17, 20),
                            }},
                           {{{"cross_entropy", takes::kernel}},
                            {
                                loss({1, 8, 3, 4}),
                                loss({31, 64, 49'155, 16}),
                                loss({33, 64, 4096, 64, 0.125}),
                                loss({33, 32, 8199, 8, 2, 3}),
                            }},
                           {{{"gather_rows", takes::kernel},
                             {"add_rows", takes::kernel},
                             {"copy_rows", takes::kernel}},
                            {
                                rows(1, 8, 1),
                                rows(33, 576, 1000),
                                rows(2100, 2056, 5),
                            }},
                           {{{"gather_rows", takes::reference},
                             {"add_rows", takes::reference},
                             {"copy_rows", takes::reference}},
                            {
                                rows(700, 333, 1000),
                            }},
                           {{{"fill_uniform", takes::kernel},
                             {"add_noise", takes::kernel},
                             {"dropout", takes::kernel}},
                            {
                                noise(1, 1),
                                noise(33, 577),
                                noise(33, 1032),
                            }},
                       },
                   .large = {
                       add_norm(8192, 4096, true, false),
                       rope(8192, 32, 128, false, false),
                       rope(8192, 32, 128, true, false),
                       gate(8192, 14336, ops::Activation::silu, 4),

                       loss({8192, 4096, 128'256, 2048}),
                   }});

}  // namespace
}  // namespace ftune
