#include <cmath>

#include <ATen/ops/arange.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fmt/format.h>

#include "ops/fp8.hpp"
#include "ops/gate.hpp"
#include "ops/norm.hpp"
#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

ops::Fp8 room_for(const Tensor& values) {
  return ops::scratch_fp8(values.size(0), values.size(1), values.device());
}

ops::Fp8 quantized(const Tensor& values) {
  ops::Fp8 codes = room_for(values);
  ops::quantize_rows(values, codes);
  return codes;
}

ops::Fp8 draw_weight(Inputs& in, int64_t outputs, int64_t inputs) {
  const ops::Fp8 all = quantized(in.matrix(outputs, inputs, 0.1).reshape({1, -1}));
  return {all.codes.view({outputs, inputs}), all.scales};
}

// Neighbouring rows get different scales.
Tensor draw_tokens(Inputs& in, int64_t rows, int64_t columns) {
  return in.matrix(rows, columns)
      .mul_(at::arange(rows, in.options().dtype(at::kFloat))
                .remainder(5)
                .exp2()
                .round()
                .unsqueeze(1));
}

Tensor exact(const ops::Fp8& matrix) {
  return matrix.codes.cpu().to(at::kDouble) * matrix.scales.cpu().unsqueeze(1);
}

bool same(const ops::Fp8& one, const ops::Fp8& other) {
  return one.scales.cpu().equal(other.scales.cpu()) && exact(one).equal(exact(other));
}

struct Shape {
  int64_t tokens;
  int64_t inputs;
  int64_t outputs;
  int64_t rank;
};

ops::LoraTerm draw_thin(Inputs& in, int64_t tokens, int64_t outputs, int64_t rank) {
  return rank > 0 ? ops::LoraTerm{in.matrix(tokens, rank), in.matrix(outputs, rank)}
                  : ops::LoraTerm();
}

Case product(const Shape& shape, bool contiguous = false) {
  const auto [tokens, inputs, outputs, rank] = shape;
  return {fmt::format("fp8_product {}x{}x{} rank={} contiguous={}", tokens, inputs, outputs, rank,
                      contiguous),
          [shape, contiguous](Inputs& in) -> Run {
            const auto [tokens, inputs, outputs, rank] = shape;
            const auto output = [&](int64_t columns) {
              const Tensor room = in.output(shape.tokens, columns);
              return contiguous ? room.contiguous() : room;
            };
            return [x = draw_tokens(in, tokens, inputs), w = draw_weight(in, outputs, inputs),
                    there = draw_thin(in, tokens, outputs, rank), y = output(outputs),
                    dy = draw_tokens(in, tokens, outputs),
                    back = draw_thin(in, tokens, inputs, rank), dx = output(inputs)] {
              ops::fp8_product(y, quantized(x), w, there, 0.5);
              ops::fp8_product(dx, quantized(dy), ops::transposed(w), back);
              return Results{{"y", y}, {"dx", dx}};
            };
          }};
}

ops::CodePath few_rows(Card card) {
  return card.type == at::kFloat ? ops::CodePath::reference : ops::CodePath::few_rows;
}

ops::CodePath hopper_alone(Card card) {
  return card.capability == 90 ? takes::hopper_in_16_bits(card) : ops::CodePath::reference;
}

ops::CodePath hopper_or_libtorch(Card card) {
  const bool suits = card.type == at::kBFloat16 && card.capability >= 89 && card.capability != 90;
  return suits ? ops::CodePath::libtorch : hopper_alone(card);
}

const Cases kCases({.awkward =
                        {
                            {{{"fp8_product", takes::reference},
                              {"quantize_rows", takes::reference},
                              {"dequantize", takes::reference},
                              {"transpose", takes::reference}},
                             {
                                 product({31, 33, 7, 16}),
                                 product({300, 333, 77, 16}),
                             }},
                            {{{"fp8_product", hopper_alone}},
                             {
                                 product({300, 144, 528, 128}),
                             }},
                            {{{"fp8_product", hopper_or_libtorch}},
                             {
                                 product({300, 144, 528, 128}, /*contiguous=*/true),
                             }},
                            {{{"fp8_product", few_rows},
                              {"quantize_rows", takes::kernel},
                              {"transpose", takes::kernel}},
                             {
                                 product({1, 16, 48, 0}),
                                 product({33, 1040, 80, 64}),
                             }},
                        },
                    .large = {product({8192, 4096, 28'672, 64}), product({32, 4096, 28'672, 64}),
                              product({32, 14'336, 4096, 64})}});

}  // namespace

TEST_CASE("a weight's scale is the least power of two that holds it", "[fp8]") {
  const auto floats = [](const std::vector<float>& values) { return upload(values, at::kCPU); };
  CHECK(ops::fp8_weight_scale(floats({448, 449, 225, 224, 1}))
            .equal(floats({1, 2, 1, 0.5, 0x1p-8F})));
  CHECK(ops::fp8_weight_scale(floats({0})).item<float>() > 0);
  CHECK(ops::fp8_weight_scale(floats({NAN, INFINITY})).isnan().all().item<bool>());
}

TEMPLATE_TEST_CASE("FP8 rounds each row to nearest, with its largest as the largest code", "[fp8]",
                   Cpu, Gpu) {
  const Inputs in(TestType::open(Precision::fp32));
  const std::vector<float> ties{448, 17, 19, -0.3F, 0x1p-10F, 0x3p-10F, 0x1p-9F, 0};
  const std::vector<double> rounded{448, 16, 20, -0.3125, 0, 0x1p-8, 0x1p-9, 0};
  const Tensor values = in.output(6, 16).copy_(upload(ties, at::kCPU).repeat({2}));
  values[1].mul_(0x1p-40);
  values[2][0].fill_(-1000);
  values[3].zero_();
  values[4][3].fill_(NAN);
  values[5][3].fill_(-INFINITY);

  const ops::Fp8 codes = quantized(values);
  const Tensor widened = in.output(6, 16);
  ops::dequantize(codes, widened);
  const Tensor expected = upload(rounded, at::kCPU).repeat({2}).to(at::kFloat);
  CHECK(std::abs(widened[2][0].item<double>() + 1000) < 1e-3);
  CHECK(widened[0].cpu().equal(expected));
  CHECK(widened[1].cpu().equal(expected * 0x1p-40));
  CHECK(widened[3].cpu().equal(expected * 0));
  CHECK(widened.narrow(0, 4, 2).isnan().all().item<bool>());
}

// The widest rows don't fit in any card's shared memory.
TEMPLATE_TEST_CASE("norms and gates write the codes of their results, which stay the same", "[fp8]",
                   Cpu, Gpu) {
  using enum ops::Activation;
  Inputs in(TestType::open(GENERATE(Precision::automatic, Precision::fp16, Precision::fp32)));
  const int64_t width = GENERATE(16, 40, 2064, 14'336, 120'000);
  const ops::Activation activation = GENERATE(silu, relu_squared);
  CAPTURE(in.options().dtype(), width, activation);
  const auto check = [&](int64_t columns, const auto& write) {
    const Tensor plain = in.output(3, columns);
    const Tensor beside = in.output(3, columns);
    const ops::Fp8 codes = room_for(plain);
    write(plain, ops::Fp8());
    write(beside, codes);
    CHECK(relative_error(beside, plain) <= (ops::packable(codes) ? 0 : 1e-2));
    CHECK(same(codes, quantized(beside.cpu())));
    CHECK(same(codes, quantized(beside)));
  };
  const Tensor x = draw_tokens(in, 3, width);
  const Tensor gate_up = in.matrix(3, ops::inputs_for_each(activation) * width, 4);
  const ops::Norm norm{.weight = in.vector(width), .epsilon = 1e-2};
  check(width,
        [&](const Tensor& y, const ops::Fp8& codes) { ops::add_norm(x, x, norm, y, codes); });
  check(width,
        [&](const Tensor& y, const ops::Fp8& codes) { ops::gate(activation, gate_up, y, codes); });
  check(gate_up.size(1), [&](const Tensor& dx, const ops::Fp8& codes) {
    ops::gate_backward(activation, gate_up, x, dx, in.output(3, width), codes);
  });
}

TEMPLATE_TEST_CASE("FP8 products are those of their codes, and keep a NaN to its token", "[fp8]",
                   Cpu, Gpu) {
  const Precision precision = GENERATE(Precision::automatic, Precision::fp16);
  Inputs in(TestType::open(precision));
  const auto [tokens, inputs, outputs, rank] =
      GENERATE(Shape{2, 16, 16, 0}, Shape{33, 2576, 1040, 64}, Shape{64, 80, 40, 192},
               Shape{65, 144, 272, 0}, Shape{2309, 48, 2064, 128}, Shape{130, 1296, 48, 64});
  CAPTURE(in.options().dtype(), tokens, inputs, outputs, rank);
  const Tensor x = draw_tokens(in, tokens, inputs);
  const ops::Fp8 weight = draw_weight(in, outputs, inputs);
  const ops::LoraTerm thin = draw_thin(in, tokens, outputs, rank);
  Tensor expected = exact(quantized(x)).mm(exact(weight).t());
  if (rank > 0)
    expected.addmm_(thin.input.cpu().to(at::kDouble), thin.weight.cpu().to(at::kDouble).t());

  const Tensor y = in.output(tokens, outputs).contiguous();
  ops::fp8_product(y, quantized(x), weight, thin, 0.75);
  CHECK(relative_error(y, 0.75 * expected) < (y.scalar_type() == at::kBFloat16 ? 4e-3 : 2e-3));
  CHECK(exact(ops::transposed(weight)).equal(exact(weight).t()));

  x[0][inputs - 1].fill_(NAN);
  const Tensor spoiled = y.clone();
  ops::fp8_product(spoiled, quantized(x), weight, thin, 0.75);
  CHECK(spoiled[0].isnan().all().item<bool>());
  CHECK(spoiled.slice(0, 1).equal(y.slice(0, 1)));
}

}  // namespace ftune
