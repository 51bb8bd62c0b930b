#include <numeric>

#include <fmt/ranges.h>

#include "ops/low_rank.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

// Adapters of one rank, side by side as a Linear's are.
struct Shape {
  int64_t tokens;
  int64_t width;
  int64_t rank;
  double dropout = 0;
  int64_t count = 1;

  std::string name(std::string_view op) const {
    return fmt::format("{} {}x{} rank={}x{} dropout={}", op, tokens, width, count, rank, dropout);
  }
  int64_t ranks() const { return round_up(count * rank, 8); }
  Tensor own(const Tensor& all, int64_t i) const { return all.narrow(1, i * rank, rank); }
  // The last has any spare columns too.
  Tensor padded(const Tensor& all, int64_t i) const {
    return i + 1 < count ? own(all, i) : all.slice(1, i * rank);
  }
  Tensor margin(Inputs& in) const { return in.output(tokens, round_up(ranks(), 64)); }
  ops::Dropout mask(Inputs& in, int64_t i) const {
    return {dropout, RandomKey().with(i), in.integers(tokens, int64_t{1} << 62)};
  }
};

std::vector<ops::LowRank> through_b(Inputs& in, const std::vector<Tensor>& parts, Shape shape) {
  shape.count = std::ssize(parts);
  const Tensor partners = in.matrix(shape.tokens, shape.ranks());
  const Tensor products = shape.margin(in);
  std::vector<ops::LowRank> adapters;
  for (const Tensor& part : parts) {
    const int64_t i = std::ssize(adapters);
    adapters.push_back({part,
                        {in.matrix(part.size(1), shape.rank, 0.25), shape.padded(products, i), 2},
                        {shape.own(partners, i), in.accumulator({part.size(1), shape.rank}), 0.5}});
  }
  return adapters;
}

std::vector<ops::LowRank> through_a(Inputs& in, const Tensor& wide, const Shape& shape) {
  const Tensor products = shape.margin(in);
  const Tensor copies = in.output(shape.tokens, shape.ranks());
  std::vector<ops::LowRank> adapters(shape.count);
  for (int64_t i = 0; i < shape.count; ++i) {
    adapters[i] = {.wide = wide,
                   .across = {in.matrix(shape.rank, shape.width, 0.25).t(),
                              shape.padded(products, i), 2, shape.padded(copies, i)},
                   .dropout = shape.mask(in, i)};
  }
  return adapters;
}

std::vector<ops::LowRank> into_a(Inputs& in, const Tensor& wide, const Shape& shape) {
  const Tensor du = in.matrix(shape.tokens, shape.ranks());
  std::vector<ops::LowRank> adapters(shape.count);
  for (int64_t i = 0; i < shape.count; ++i) {
    adapters[i] = {.wide = wide,
                   .down = {shape.own(du, i), in.accumulator({shape.rank, shape.width}).t(), 0.5},
                   .dropout = shape.mask(in, i)};
  }
  return adapters;
}

Results results_of(const std::vector<ops::LowRank>& adapters, Results results = {}) {
  for (const ops::LowRank& one : adapters) {
    results.push_back({"product", one.across.product});
    results.push_back({"copy", one.across.copy});
    results.push_back({"gradient", one.down.gradient});
  }
  return results;
}

Run running(const std::vector<ops::LowRank>& adapters) {
  return [=] {
    ops::low_rank(adapters);
    return results_of(adapters);
  };
}

Case both(int64_t tokens, const std::vector<int64_t>& widths, int64_t rank) {
  return {fmt::format("low_rank both {}x{} rank={}", tokens, widths, rank), [=](Inputs& in) {
            const Tensor wide = in.matrix(tokens, std::reduce(widths.begin(), widths.end()));
            return running(through_b(in, wide.split_with_sizes(widths, 1), {tokens, 0, rank}));
          }};
}

Case product(const Shape& shape) {
  return {shape.name("low_rank product"), [=](Inputs& in) {
            return running(through_a(in, in.matrix(shape.tokens, shape.width), shape));
          }};
}

Case gradient(const Shape& shape) {
  return {shape.name("low_rank gradient"), [=](Inputs& in) {
            return running(into_a(in, in.matrix(shape.tokens, shape.width), shape));
          }};
}

Case dropped(const Shape& shape) {
  return {shape.name("low_rank dropped"), [=](Inputs& in) -> Run {
            const Tensor du = in.matrix(shape.tokens, shape.ranks());
            std::vector<ops::DroppedTerm> terms(shape.count);
            for (int64_t i = 0; i < shape.count; ++i) {
              terms[i] = {shape.own(du, i), in.matrix(shape.rank, shape.width, 0.25).t(),
                          shape.mask(in, i)};
            }
            return [terms, dx = in.matrix(shape.tokens, shape.width)] {
              ops::add_dropped(dx, terms, 2);
              return Results{{"dx", dx}};
            };
          }};
}

using enum ops::Activation;

Case with_gate(const Shape& shape, ops::Activation activation = silu) {
  return {shape.name("gate_low_rank"), [=](Inputs& in) -> Run {
            const Tensor x =
                in.matrix(shape.tokens, ops::inputs_for_each(activation) * shape.width, 4);
            const Tensor y = in.output(shape.tokens, shape.width);
            return [=, adapters = through_a(in, y, shape)] {
              ops::gate_low_rank(activation, x, adapters.front());
              return results_of(adapters, {{"y", y}});
            };
          }};
}

Case with_gate_backward(const Shape& shape, ops::Activation activation = silu, int parts = 2) {
  return {shape.name("gate_low_rank_backward"), [=](Inputs& in) -> Run {
            const Tensor x = in.matrix(shape.tokens, 2 * shape.width, 4);
            const Tensor dx = in.matrix(shape.tokens, 2 * shape.width);
            const auto adapters = through_b(in, dx.chunk(parts, 1), shape);
            return [=, output = into_a(in, {}, shape).front()] {
              ops::gate_low_rank_backward(activation, x, dx, adapters, output);
              return results_of(adapters, {{"dx", dx}, {"da", output.down.gradient}});
            };
          }};
}

ops::CodePath separate(Card /*card*/) { return ops::CodePath::separate_products; }

ops::CodePath fused_from_ampere(Card card) {
  return card.type != at::kFloat && card.capability >= 80 ? ops::CodePath::kernel : separate(card);
}

std::vector<Case> large_cases() {
  constexpr int64_t kTokens = 8192;
  std::vector<Case> cases;
  for (const int64_t rank : {16, 32, 64, 128}) {
    cases.push_back(both(kTokens, {4096}, rank));
    cases.push_back(both(kTokens, {4096, 1024, 1024}, rank));
    for (const double dropout : {0.0, 0.05}) {
      cases.push_back(with_gate({kTokens, 14'336, rank, dropout}));
      cases.push_back(with_gate_backward({kTokens, 14'336, rank, dropout}));
      for (const auto& make : {product, gradient})
        cases.push_back(make({kTokens, 4096, rank, dropout, dropout > 0 ? 3 : 1}));
    }
    cases.push_back(dropped({kTokens, 4096, rank, 0.05, 3}));
    cases.push_back(dropped({kTokens, 14'336, rank, 0.05}));
  }
  return cases;
}

const Cases kCases({.awkward =
                        {
                            {{{"low_rank", separate}},
                             {
                                 both(31, {64, 33}, 3),
                                 both(33, {64, 64}, 40),
                                 product({33, 72, 96}),
                                 product({2309, 33, 5, 0.25, 2}),
                                 gradient({33, 72, 48}),
                                 gradient({2309, 33, 5, 0.25, 2}),
                                 dropped({2309, 33, 5, 0.25, 2}),
                                 with_gate({31, 72, 136, 0.25}),
                                 with_gate_backward({31, 72, 44}),
                             }},
                            {{{"low_rank", fused_from_ampere}},
                             {
                                 both(1, {8}, 8),
                                 both(31, {64, 40, 8}, 3),
                                 both(33, {1032, 40, 520}, 16),
                                 both(33, {72, 40, 520, 8}, 12),
                                 both(611, {1032, 40, 520}, 32),
                                 both(2309, {512, 8}, 8),
                                 both(300, {49'160}, 16),
                                 both(611, {24'584, 9728}, 8),
                                 both(33, {70'008}, 32),
                                 product({1, 8, 1}),
                                 product({33, 1032, 48}),
                                 product({31, 72, 5, 0.25, 4}),
                                 product({611, 2568, 16, 0.25, 3}),
                                 product({8201, 1032, 32, 0.25}),
                                 product({131, 1032, 128, 0.25, 2}),
                                 gradient({1, 8, 1, 0.25}),
                                 gradient({31, 72, 5, 0.25, 4}),
                                 gradient({2309, 2568, 16, 0.25, 3}),
                                 gradient({131, 520, 24, 0.25, 2}),
                                 gradient({131, 520, 60, 0.25, 2}),
                                 gradient({611, 1032, 128, 0.25}),
                                 gradient({307, 17'416, 8, 0.25}),
                                 dropped({1, 8, 1, 0.25}),
                                 dropped({31, 72, 5, 0.25, 4}),
                                 dropped({4099, 2568, 16, 0.25, 3}),
                                 dropped({131, 520, 128, 0.25, 2}),
                                 with_gate({1, 8, 8}),
                                 with_gate({31, 72, 5}, relu_squared),
                                 with_gate({33, 1032, 16, 0.25}, gelu_tanh),
                                 with_gate({611, 9728, 16}),
                                 with_gate({131, 1032, 24, 0.25}),
                                 with_gate({131, 1032, 64}),
                                 with_gate({131, 1032, 128, 0.25}),
                                 with_gate_backward({1, 8, 8}),
                                 with_gate_backward({131, 1032, 12}, silu, /*parts=*/1),
                                 with_gate_backward({31, 72, 5, 0.25}),
                                 with_gate_backward({33, 1032, 16}, gelu_tanh),
                                 with_gate_backward({611, 9728, 16, 0.25}),
                                 with_gate_backward({611, 4104, 32, 0.25}),
                                 with_gate_backward({307, 17'416, 32}),
                             }},
                            // On a card with room for it, the gate's kernel makes the products.
                            {{{"low_rank", separate}},
                             {
                                 with_gate_backward({33, 72, 40}),
                                 with_gate_backward({131, 1032, 64}),
                                 with_gate_backward({131, 1032, 128}, gelu_tanh),
                             }},
                        },
                    .large = large_cases()});

}  // namespace
}  // namespace ftune
