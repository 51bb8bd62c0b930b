#include "tests/ops/cases.hpp"

#include <cmath>
#include <limits>
#include <optional>

#include <ATen/ops/full.h>
#include <fmt/ranges.h>

#include "ops/adamw.hpp"
#include "ops/attention.hpp"
#include "ops/gate.hpp"
#include "ops/loss.hpp"
#include "ops/matmul.hpp"
#include "ops/noise.hpp"
#include "ops/norm.hpp"
#include "ops/rope.hpp"
#include "tensor/device.hpp"

namespace ftune {

Tensor Inputs::output(std::int64_t rows, std::int64_t columns) const {
  return at::full({rows, round_up(columns, 8) + 8}, NAN, options_).narrow(1, 0, columns);
}

Tensor Inputs::matrix(std::int64_t rows, std::int64_t columns, double bound) {
  const Tensor drawn = at::empty({rows, columns}, at::kBFloat16);
  key_ = key_.with("next");
  ops::fill_uniform(drawn, key_, bound);
  return output(rows, columns).copy_(drawn);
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

namespace {

using std::int64_t;
using Results = std::vector<NamedTensor>;

ops::Norm draw_norm(Inputs& in, int64_t width, bool trained) {
  return {in.vector(width), trained ? in.accumulator({width}) : Tensor(), 1e-2};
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

Case add_norm(int64_t rows, int64_t width, bool branch, bool trained) {
  return {
      fmt::format("add_norm {}x{} branch={} trained={}", rows, width, branch, trained),
      [=](Inputs& in) -> Run {
        return [x = in.matrix(rows, width), b = branch ? in.matrix(rows, width) : Tensor(),
                norm = draw_norm(in, width, trained), y = in.output(rows, width),
                dy = in.matrix(rows, width), dx = in.matrix(rows, width)] {
          const Tensor sum = ops::add_norm(x, b, norm, y);
          const Tensor again = ops::add_norm_backward(sum, norm, dy, dx);
          return Results{
              {"sum", sum}, {"y", y}, {"y again", again}, {"dx", dx}, {"dw", norm.weight_gradient}};
        };
      }};
}

Case rope(int64_t rows, int64_t heads, int64_t size, bool normed, bool trained) {
  return {fmt::format("rope {}x{}x{} normed={} trained={}", rows, heads, size, normed, trained),
          [=](Inputs& in) -> Run {
            const ops::Rotation rotation{in.integers(rows, 131'072),
                                         in.vector(size / 2).to(at::kFloat).abs(),
                                         normed ? draw_norm(in, size, trained) : ops::Norm()};
            return [rotation, x = in.matrix(rows, heads * size), dy = in.matrix(rows, heads * size),
                    dx = in.output(rows, heads * size)] {
              const Tensor y = ops::rope(x, rotation);
              ops::rope_backward(x, rotation, dy, dx);
              return Results{{"y", y}, {"dx", dx}, {"dw", rotation.norm.weight_gradient}};
            };
          }};
}

Case gate(int64_t rows, int64_t width, ops::Activation activation, double bound) {
  return {fmt::format("gate {}x{} {} within {}", rows, width,
                      activation == ops::Activation::silu ? "silu" : "gelu", bound),
          [=](Inputs& in) -> Run {
            return [activation, x = in.matrix(rows, 2 * width, bound), y = in.output(rows, width),
                    dy = in.matrix(rows, width), dx = in.output(rows, 2 * width)] {
              ops::gate(activation, x, y);
              const Tensor again = ops::gate_backward(activation, x, dy, dx);
              return Results{{"y", y}, {"y again", again}, {"dx", dx}};
            };
          }};
}

struct AttentionShape {
  std::vector<std::int32_t> starts;
  int64_t heads;
  int64_t kv_heads;
  int64_t size;
  std::optional<int64_t> window;
  std::int32_t cached = 0;  // Extra keys before the last segment.
};

Case attention(const AttentionShape& shape) {
  return {
      fmt::format("attention {} {}/{}x{} window={} cached={}", shape.starts, shape.heads,
                  shape.kv_heads, shape.size, shape.window.value_or(0), shape.cached),
      [=](Inputs& in) -> Run {
        std::vector<std::int32_t> key_starts = shape.starts;
        key_starts.back() += shape.cached;
        const Segments rows(shape.starts, in.options().device());
        const Segments keys(key_starts, in.options().device());
        const auto draw = [&](const Segments& segments, int64_t heads) {
          return in.matrix(segments.starts.back(), heads * shape.size, 2).unflatten(1, {heads, -1});
        };
        const ops::Heads heads{draw(rows, shape.heads), draw(keys, shape.kv_heads),
                               draw(keys, shape.kv_heads)};
        return [=, dy = draw(rows, shape.heads).contiguous()] {
          const ops::Visibility visibility{rows, keys, 0.11, shape.window};
          const ops::Attended y = ops::attention(heads, visibility);
          if (shape.cached > 0) return Results{{"y", y.output}};
          const ops::Heads d = ops::attention_backward(heads, visibility, y, dy);
          return Results{{"y", y.output}, {"dq", d.queries}, {"dk", d.keys}, {"dv", d.values}};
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
                    targets = in.integers(shape.targets, shape.vocabulary),
                    slopes = in.accumulator({shape.targets}) * 100] {
              const ops::Scored scored = ops::score(hidden, layer, targets, shape.chunk,
                                                    [&](const Tensor& chunk, int64_t first) {
                                                      return slopes.narrow(0, first, chunk.size(0));
                                                    });
              return Results{{"log p", scored.log_probabilities},
                             {"dx", scored.hidden_gradient},
                             {"dw", layer.weight_gradient}};
            };
          }};
}

Case noise(int64_t rows, int64_t width) {
  return {fmt::format("noise {}x{}", rows, width), [=](Inputs& in) -> Run {
            return [filled = in.output(rows, width), x = in.matrix(rows, width),
                    keys = in.integers(rows, int64_t{1} << 62)] {
              ops::fill_uniform(filled, RandomKey(7), 0.3);
              return Results{{"uniform", filled},
                             {"dropout", ops::dropout(x, keys, RandomKey(8), 0.25)}};
            };
          }};
}

// Three updates, of which the second meets `poison` in a gradient and runs at `second_rate`.
Case adamw(int64_t rows, int64_t columns, double max_norm, double poison = 0,
           double second_rate = 0.1) {
  return {fmt::format("adamw {}x{} max_norm={} poison={} rate={}", rows, columns, max_norm, poison,
                      second_rate),
          [=](Inputs& in) -> Run {
            std::vector<ops::TrainedTensor> tensors;
            std::vector<Tensor> gradients;
            for (const Tensor& value :
                 {in.matrix(rows, columns), in.vector(columns), in.matrix(1, 1)}) {
              const auto fresh = [&] { return in.accumulator(value.sizes()); };
              tensors.push_back({value, fresh().copy_(value), fresh(), fresh(), fresh().square(),
                                 value.dim() == 2});
              gradients.push_back(fresh());
            }
            return [=, optimizer = ops::AdamW(tensors)] {
              Results results;
              const Tensor loss = gradients[0].new_ones({}, at::kDouble);
              for (int step = 0; step < 3; ++step) {
                for (std::size_t i = 0; i < tensors.size(); ++i)
                  tensors[i].gradient.add_(gradients[i]);
                if (step == 1) tensors[1].gradient.add_(poison);
                const ops::Verdict verdict = optimizer.update(
                    {step == 1 ? second_rate : 0.1, 0.9, 0.99, 1e-8, 0.5, max_norm}, loss);
                results.push_back({"applied", verdict.applied});
                if (step != 1) results.push_back({"norm", verdict.gradient_norm});
              }
              for (const ops::TrainedTensor& tensor : tensors) {
                results.insert(results.end(), {{"value", tensor.value},
                                               {"master", tensor.master},
                                               {"mean", tensor.mean},
                                               {"square", tensor.square},
                                               {"gradient", tensor.gradient}});
              }
              results.push_back({"updates", optimizer.updates()});
              return results;
            };
          }};
}

}  // namespace

std::vector<Case> agreement_cases() {
  using enum ops::Activation;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return {
      matmul(1, 8, 1),
      matmul(31, 33, 7),
      matmul(33, 576, 16),
      matmul(2100, 64, 48),

      add_norm(1, 8, true, true),
      add_norm(31, 576, false, true),
      add_norm(33, 2560, true, false),
      add_norm(2100, 64, true, true),
      add_norm(3, 16384, true, true),

      rope(1, 1, 16, false, false),
      rope(31, 9, 64, false, false),
      rope(33, 3, 96, true, true),
      rope(33, 32, 128, true, false),
      rope(2100, 5, 32, true, true),
      rope(5, 3, 512, true, true),

      gate(1, 8, silu, 4),
      gate(31, 1536, silu, 200),
      gate(33, 9728, silu, 4),
      gate(33, 1032, gelu_tanh, 4),
      gate(31, 64, gelu_tanh, 200),

      attention({{0, 1, 32, 65, 300}, 9, 3, 64}),
      attention({{0, 31, 700}, 4, 1, 128}),
      attention({{0, 33, 300}, 4, 4, 16, 7}),
      attention({{0, 200}, 2, 1, 256, 150}),
      attention({{0, 1}, 8, 2, 64, {}, 33}),
      attention({{0, 1}, 8, 2, 64, 7, 33}),
      attention({{0, 5}, 8, 2, 64, {}, 31}),

      loss({1, 8, 3, 4}),
      loss({31, 64, 49'155, 16}),
      loss({33, 64, 4096, 64, 0.125}),
      loss({33, 32, 8199, 8, 2, 3}),

      noise(1, 1),
      noise(33, 577),

      adamw(1, 1, 1),
      adamw(33, 577, 1e-3),
      adamw(31, 8, kInfinity),
      adamw(33, 577, 1, NAN),
      adamw(33, 577, 1, kInfinity),
      adamw(33, 577, kInfinity, 1e30),
      adamw(33, 577, 1, 0, 1e39),
  };
}

std::vector<Case> speed_cases() {
  return {add_norm(8192, 4096, true, false),
          rope(8192, 32, 128, false, false),
          rope(8192, 32, 128, true, false),
          gate(8192, 14336, ops::Activation::silu, 4),
          attention({{0, 2048, 4096, 6144, 8192}, 32, 8, 128}),
          loss({8192, 4096, 128'256, 2048}),
          adamw(4096, 14336, 1)};
}

}  // namespace ftune
