// Holds each explicit backward pass of the CPU to autograd over the op's reference. They are in
// turn the oracles of the kernels' backward passes.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/layer_norm.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "ops/attention.hpp"
#include "ops/axial_rope.hpp"
#include "ops/dispatch.hpp"
#include "ops/divergence.hpp"
#include "ops/elementwise.hpp"
#include "ops/gate.hpp"
#include "ops/hyper_connection.hpp"
#include "ops/layer_norm.hpp"
#include "ops/output_gate.hpp"
#include "ops/rope.hpp"
#include "ops/route.hpp"
#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;
using Tensors = std::vector<Tensor>;

constexpr int64_t kRows = 37;
constexpr double kTolerance = 2e-6;

Tensor zeros_for(const Tensor& tensor) {
  return tensor.defined() ? tensor.new_zeros(tensor.sizes()) : tensor;
}

void check_all(const Tensors& actual, const Tensors& expected) {
  REQUIRE(actual.size() == expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    INFO("result " << i);
    REQUIRE(actual[i].defined() == expected[i].defined());
    if (expected[i].defined()) CHECK(relative_error(actual[i], expected[i]) < kTolerance);
  }
}

}  // namespace

TEST_CASE("the norm's backward pass is autograd's") {
  Inputs in(at::kFloat);
  const Tensor x = in.matrix(kRows, 50);
  const Tensor dy = in.matrix(kRows, 50);
  const ops::Norm norm{in.vector(50), zeros_for(x[0]), 1e-2, GENERATE(0.0, 1.0)};
  const Tensor dx = zeros_for(x);
  const Tensor again = ops::scratch_for(norm, x);
  ops::add_norm_backward(x, norm, dy, dx, again);
  CHECK(again.equal(ops::rms_norm_reference(x, norm.weight, norm)));
  const auto forward = [&](const Tensors& of) {
    return ops::rms_norm_reference(of[0], of[1], norm);
  };
  check_all({dx, norm.weight_gradient}, ops::vjp(forward, {x, norm.weight}, dy));
}

TEST_CASE("LayerNorm's backward pass is autograd's") {
  Inputs in(at::kFloat);
  const Tensor x = in.matrix(kRows, 50) + 0.5;
  const Tensor dy = in.matrix(kRows, 50);
  const auto parameter = [&] {
    return Parameter{.value = in.vector(50), .gradient = zeros_for(x[0])};
  };
  const ops::LayerNorm norm{parameter(), parameter(), 1e-2};
  const Tensor dx = zeros_for(x);
  ops::add_layer_norm_backward(x, norm, dy, dx);
  const auto forward = [](const Tensors& of) {
    return at::layer_norm(of[0], {50}, of[1], of[2], 1e-2);
  };
  check_all({dx, norm.weight.gradient, norm.bias.gradient},
            ops::vjp(forward, {x, norm.weight.value, norm.bias.value}, dy));
}

TEST_CASE("the elementwise ops' backward passes are autograd's") {
  Inputs in(at::kFloat);
  const Tensor x = in.matrix(kRows, 50, 4);
  const Tensor dy = in.matrix(kRows, 50);
  const Tensor dx = zeros_for(x);
  const auto check = [&](const auto& op, const auto& settings) {
    const auto forward = [&](const Tensors& of) {
      Tensor output = zeros_for(x);
      op(of[0], settings, output);
      return output;
    };
    check_all({dx}, ops::vjp(forward, {x}, dy));
  };
  for (const bool tanh : {false, true}) {
    ops::gelu_backward(x, tanh, dy, dx);
    check(ops::gelu, tanh);
  }
  const ops::Bounds bounds{-x[0][0].abs().view({1}), x[0][0].abs().view({1})};
  ops::clamp_backward(x, bounds, dy, dx);
  check(ops::clamp, bounds);
  const ops::Standardization standardization{3, in.vector(50), in.vector(50)};
  ops::standardize_backward(standardization, dy, dx);
  check(ops::standardize, standardization);
}

TEST_CASE("axial RoPE is RoPE of each part of a head, and its backward pass is autograd's") {
  const int64_t parts = GENERATE(1, 2);
  Inputs in(at::kFloat);
  const Tensor x = in.matrix(kRows, 60).unflatten(1, {3, 20});
  const Tensor dy = in.matrix(kRows, 60).unflatten(1, {3, 20});
  const ops::AxialRotation rotation{in.integers(2 * kRows, 100).view({2, kRows}),
                                    in.integers(10, 2), in.vector(10), parts};
  const auto forward = [&](const Tensors& of) {
    Tensors rotated;
    for (int64_t part = 0; part < parts; ++part) {
      rotated.push_back(ops::rope(of[0].chunk(parts, 2)[part].clone(),
                                  {.positions = rotation.positions,
                                   .frequencies = rotation.frequencies.chunk(parts)[part],
                                   .axes = rotation.axes.chunk(parts)[part]}));
    }
    return at::cat(rotated, 2);
  };
  const Tensor y = zeros_for(x);
  const Tensor dx = dy.contiguous();
  ops::axial_rope(x, rotation, y);
  ops::axial_rope_backward(dx, rotation);
  check_all({y, dx}, {forward({x}), ops::vjp(forward, {x}, dy)[0]});
}

TEST_CASE("RoPE's backward pass is autograd's") {
  const int64_t pairs = GENERATE(0, 4, 10);
  const bool normed = GENERATE(false, true);
  Inputs in(at::kFloat);
  const Tensor x = in.matrix(kRows, 60).unflatten(1, {3, 20});
  const Tensor dy = in.matrix(kRows, 60).unflatten(1, {3, 20});
  const Tensor weight = normed ? in.vector(20) : Tensor();
  const ops::Rotation rotation{in.integers(kRows, 1000), in.vector(10).narrow(0, 0, pairs),
                               ops::Norm{weight, zeros_for(weight), 1e-2, 1}, 1.25};
  const auto forward = [&](const Tensors& of) {
    ops::Rotation own = rotation;
    own.norm.weight = of[1];
    return ops::rope(of[0].clone(), own);
  };
  const Tensor dx = dy.clone();
  ops::rope_backward(x, rotation, dx, dx);
  check_all({dx, rotation.norm.weight_gradient}, ops::vjp(forward, {x, weight}, dy));
}

TEST_CASE("each activation's backward pass is autograd's, also in place") {
  using enum ops::Activation;
  const ops::Activation activation = GENERATE(silu, gelu_tanh, relu_squared, clamped_swiglu);
  const bool over_input = GENERATE(false, true) && activation != clamped_swiglu;
  CAPTURE(activation, over_input);
  Inputs in(at::kFloat);
  const Tile width{0, 50};
  const Tensor x = in.matrix(kRows, ops::inputs_for_each(activation) * width.rows, 12);
  const Tensor dx = in.matrix(kRows, x.size(1));
  const Tensor dy = over_input ? width.columns_of(dx) : in.matrix(kRows, width.rows);
  const auto forward = [&](const Tensors& of) { return ops::gate_reference(activation, of[0]); };
  const Tensors expected{forward({x}), ops::vjp(forward, {x}, dy)[0]};
  const Tensor y = over_input ? width.columns_of(x) : dy;
  ops::gate_backward(activation, x, dy, dx, y);
  check_all({y, dx}, expected);
}

TEST_CASE("the output gate's backward pass is autograd's") {
  Inputs in(at::kFloat);
  const auto draw = [&] { return in.matrix(kRows, 60, 4).unflatten(1, {3, 20}); };
  const Tensor x = draw();
  const Tensor gates = draw();
  const Tensor dy = draw();
  const auto forward = [](const Tensors& of) {
    Tensor output = zeros_for(of[0]);
    ops::output_gate(of[0], of[1], output);
    return output;
  };
  const ops::OutputGateGradients found{dy.clone(), draw()};
  const Tensor again = draw();
  ops::output_gate_backward(x, gates, found, again);
  CHECK(again.equal(forward({x, gates})));
  check_all({found.of_values, found.of_gates}, ops::vjp(forward, {x, gates}, dy));
}

TEST_CASE("the hyper-connections' backward passes are autograd's") {
  Inputs in(at::kFloat);
  const Tensor streams = in.matrix(kRows, 60);
  const Tensor gates = in.matrix(kRows, 60, 4);
  const Tensor branch = in.matrix(kRows, 20);
  const Tensor logits = in.matrix(kRows, 3, 4);

  const auto mix = [&](const Tensors& of) {
    Tensor mixed = zeros_for(branch);
    ops::mix_streams(of[0], of[1], mixed);
    return mixed;
  };
  const ops::MixGradients mixed{in.matrix(kRows, 20), zeros_for(streams), zeros_for(gates)};
  ops::mix_streams_backward(streams, gates, mixed);
  check_all({mixed.of_normed, mixed.of_gates}, ops::vjp(mix, {streams, gates}, mixed.of_mixed));

  const auto inject = [&](const Tensors& of) { return ops::inject(streams, of[0], of[1]); };
  const ops::InjectGradients injected{in.matrix(kRows, 60), zeros_for(branch), zeros_for(logits)};
  ops::inject_backward(branch, logits, injected);
  check_all({injected.of_branch, injected.of_logits},
            ops::vjp(inject, {branch, logits}, injected.of_streams));
}

TEST_CASE("routing's backward pass is autograd's") {
  const bool sigmoid = GENERATE(false, true);
  const bool normalizes = GENERATE(false, true);
  const ops::Routing routing{12, 3, sigmoid, normalizes, 2.5};
  Inputs in(at::kFloat);
  const Tensor logits = in.matrix(kRows, 12, 3);
  const Tensor by_row = in.matrix(3 * kRows, 1);
  const Tensor by_score = in.matrix(kRows, 12);
  const auto forward = [&](const Tensors& of) {
    const ops::Route taken = ops::route(of[0], {}, routing);
    return at::cat({taken.weights.log(), taken.scores.clone()}, 1);
  };
  const ops::Route taken = ops::route(logits, {}, routing);
  check_all({ops::route_backward(logits, taken, by_row, by_score, at::kFloat)},
            ops::vjp(forward, {logits}, at::cat({by_row.take(taken.rows), by_score}, 1)));
}

TEST_CASE("the backward passes of cross-entropy and of divergences are autograd's") {
  const double cap = GENERATE(0.0, 3.0);
  const std::optional<double> beta =
      GENERATE(as<std::optional<double>>{}, std::nullopt, 0.0, 0.3, 1.0);
  CAPTURE(cap, beta.value_or(-1));
  Inputs in(at::kFloat);
  const Tensor hidden = in.matrix(kRows, 16);
  const Tensor weight = in.matrix(101, 16);
  const ops::OutputLayer layer{weight, zeros_for(weight), 1.5, cap};
  const ops::Teaching teaching{in.matrix(kRows, 8), {in.matrix(101, 8)}, beta.value_or(0)};
  const Tensor targets = in.integers(kRows, 101);
  const Tensor by_target = in.vector(kRows);

  const auto forward = [&](const Tensors& of) -> Tensor {
    const Tensor log_q = ops::to_logits(of[0].mm(of[1].t()), layer).log_softmax(1);
    if (!beta) return log_q.gather(1, targets.unsqueeze(1)).squeeze(1);
    const Tensor q = log_q.exp();
    const Tensor p = ops::logits(teaching.hidden, teaching.layer).softmax(1);
    const auto kl = [](const Tensor& a, const Tensor& b) { return (a * (a / b).log()).sum(1); };
    if (*beta == 0 || *beta == 1) return *beta == 0 ? -kl(p, q) : -kl(q, p);
    const Tensor m = *beta * p + (1 - *beta) * q;
    return -(*beta * kl(p, m) + (1 - *beta) * kl(q, m));
  };
  const auto gradients = [&](const Tensor& chunk, int64_t first) {
    return by_target.narrow(0, first, chunk.size(0));
  };
  const Tensor dx = hidden.clone();
  const Tensor scores = beta ? ops::score_against(dx, layer, teaching, 20, gradients)
                             : ops::score(dx, layer, targets, 20, gradients);
  check_all({scores}, {forward({hidden, weight})});
  check_all({dx, layer.weight_gradient}, ops::vjp(forward, {hidden, weight}, by_target));
}

TEST_CASE("the CPU's attention is the reference, and its backward pass is autograd's") {
  const int64_t window = GENERATE(1000, 50);
  const std::int32_t cached = GENERATE(0, 21);
  const bool has_sinks = GENERATE(false, true);
  const std::string seen = GENERATE(as<std::string>{}, "earlier keys", "runs", "whole segments");
  CAPTURE(window, cached, has_sinks, seen);
  std::vector<Tile> runs;
  if (seen == "runs") runs = {{3, 31}, {34, 90}, {124, 5}};
  if (seen == "whole segments") runs = {{0, 1}, {1, 33}, {34, 600}};
  Inputs in(at::kFloat);
  const Segments rows({0, 1, 34, 634}, at::kCPU);
  const Segments keys({0, 1, 34, 634 + cached}, at::kCPU);
  const auto draw = [&](const Segments& segments, int64_t heads) {
    return in.matrix(segments.starts.back(), heads * 16, 2).unflatten(1, {heads, 16});
  };
  const ops::Heads heads{draw(rows, 4), draw(keys, 2), draw(keys, 2),
                         has_sinks ? in.matrix(1, 4, 4)[0] : Tensor()};
  const Tensor dy = draw(rows, 4);

  // All segments at once, under one mask.
  const Tensor own_key = at::arange(634, at::kLong).unsqueeze(1);
  own_key.slice(0, 34).add_(cached);
  const Tensor first_key = (own_key >= 1) + (own_key >= 34) * 33;
  const Tensor key = at::arange(634 + cached, at::kLong);
  const Tensor last_key = own_key.clone();
  for (const Tile run : runs) run.of(last_key).fill_(run.of(own_key).max());
  const Tensor mask = (key <= last_key) & (key >= first_key) & (key > own_key - window);
  const auto forward = [&](const Tensors& of) {
    const auto by_head = [&](int i) { return of[i].transpose(0, 1).unsqueeze(0); };
    const Tensor sinks = has_sinks ? of[3].view({-1, 1, 1}) : Tensor();
    return ops::attention_reference({by_head(0), by_head(1), by_head(2), sinks}, mask, 0.3)[0]
        .transpose(0, 1);
  };

  ops::AttentionMask masking{rows, keys, 0.3, window, /*causal=*/seen != "whole segments"};
  if (seen == "runs") masking.reach = reach_within(runs, 634, at::kCPU);
  const ops::AttentionOutput y{draw(rows, 4), in.accumulator({634, 4})};
  const ops::Heads found{draw(rows, 4), draw(keys, 2), draw(keys, 2), zeros_for(heads.sinks)};
  ops::attention(heads, masking, y);
  ops::attention_backward(heads, masking, y, dy, found);
  const Tensors inputs{heads.queries, heads.keys, heads.values, heads.sinks};
  check_all({y.output}, {forward(inputs)});
  check_all({found.queries, found.keys, found.values, found.sinks}, ops::vjp(forward, inputs, dy));
}

}  // namespace ftune
