#include <numeric>

#include <fmt/ranges.h>

#include "ops/low_rank.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

// Side by side in `wide`, as a Linear's parts are. The last product has spare columns.
std::vector<ops::LowRank> draw_adapters(Inputs& in, const Tensor& wide,
                                        const std::vector<int64_t>& widths, int64_t rank) {
  const int64_t tokens = wide.size(0);
  const int64_t ranks = rank * std::ssize(widths);
  const Tensor partners = in.matrix(tokens, ranks);
  const Tensor products = in.output(tokens, round_up(ranks, 64));
  std::vector<ops::LowRank> adapters;
  int64_t first = 0;
  for (const Tensor& part : wide.split_with_sizes(widths, 1)) {
    const int64_t end = first + rank < ranks ? first + rank : products.size(1);
    adapters.push_back(
        {part,
         {in.matrix(part.size(1), rank, 0.25), products.slice(1, first, end), 2},
         {partners.narrow(1, first, rank), in.accumulator({part.size(1), rank}), 0.5}});
    first += rank;
  }
  return adapters;
}

Results results_of(const std::vector<ops::LowRank>& adapters, Results results = {}) {
  for (const ops::LowRank& one : adapters) {
    results.push_back({"product", one.across.product});
    results.push_back({"gradient", one.down.gradient});
  }
  return results;
}

Case alone(int64_t tokens, const std::vector<int64_t>& widths, int64_t rank) {
  return {fmt::format("low_rank {}x{} rank={}", tokens, widths, rank), [=](Inputs& in) -> Run {
            const Tensor wide = in.matrix(tokens, std::reduce(widths.begin(), widths.end()));
            return [adapters = draw_adapters(in, wide, widths, rank)] {
              ops::low_rank(adapters);
              return results_of(adapters);
            };
          }};
}

Case with_gate(int64_t tokens, int64_t width, int64_t rank, ops::Activation activation) {
  return {fmt::format("gate_low_rank {}x{} rank={}", tokens, width, rank), [=](Inputs& in) -> Run {
            return [activation, x = in.matrix(tokens, 2 * width, 4), y = in.output(tokens, width),
                    a = in.matrix(rank, width, 0.25), u = in.output(tokens, 64)] {
              ops::gate_low_rank(activation, x, y, {a.t(), u, 2});
              return Results{{"y", y}, {"u", u}};
            };
          }};
}

Case with_gate_backward(int64_t tokens, int64_t width, int64_t rank, ops::Activation activation) {
  return {fmt::format("gate_low_rank_backward {}x{} rank={}", tokens, width, rank),
          [=](Inputs& in) -> Run {
            const Tensor dx = in.output(tokens, 2 * width);
            return [=, x = in.matrix(tokens, 2 * width, 4), spent = in.output(tokens, 2 * width),
                    dy = in.matrix(tokens, width),
                    adapters = draw_adapters(in, dx, {width, width}, rank),
                    du = in.matrix(tokens, rank), da = in.accumulator({rank, width})] {
              dx.narrow(1, 0, width).copy_(dy);
              ops::gate_low_rank_backward(activation, spent.copy_(x), dx, adapters,
                                          {du, da.t(), 0.5});
              return results_of(adapters, {{"dx", dx}, {"da", da}});
            };
          }};
}

using enum ops::Activation;

ops::CodePath separate(Card /*card*/) { return ops::CodePath::separate_products; }

ops::CodePath fused_from_ampere(Card card) {
  return card.type != at::kFloat && card.capability >= 80 ? ops::CodePath::kernel : separate(card);
}

const Cases kCases({.awkward =
                        {
                            {{{"low_rank", separate}},
                             {
                                 alone(31, {64, 33}, 3),
                                 alone(33, {64, 64}, 32),
                                 with_gate(31, 72, 5, silu),
                                 with_gate_backward(31, 72, 24, silu),
                             }},
                            {{{"low_rank", fused_from_ampere}},
                             {
                                 alone(1, {8}, 8),
                                 alone(33, {1032, 40, 520}, 16),
                                 alone(2309, {512, 8}, 8),
                                 alone(300, {49'160}, 16),
                                 with_gate(1, 8, 8, silu),
                                 with_gate(33, 1032, 16, gelu_tanh),
                                 with_gate(611, 9728, 16, silu),
                                 with_gate_backward(1, 8, 8, silu),
                                 with_gate_backward(33, 1032, 16, gelu_tanh),
                                 with_gate_backward(611, 9728, 16, silu),
                             }},
                        },
                    .large = {alone(8192, {4096}, 16), alone(8192, {4096, 1024, 1024}, 16),
                              alone(8192, {14'336, 14'336}, 16), with_gate(8192, 14'336, 16, silu),
                              with_gate_backward(8192, 14'336, 16, silu)}});

}  // namespace
}  // namespace ftune
