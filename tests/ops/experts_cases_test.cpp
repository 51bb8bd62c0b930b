#include <numeric>

#include <fmt/ranges.h>

#include "ops/grouped.hpp"
#include "ops/route.hpp"
#include "tensor/device.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using ops::Weighted;
using std::int64_t;

// The logits have few bits, so many of them tie.
Case route(int64_t tokens, int64_t width, const ops::Routing& routing, double bound = 2) {
  return {fmt::format("route {}x{} to {} of {} sigmoid={} normalizes={} groups={} within {}",
                      tokens, width, routing.chosen, routing.experts, routing.sigmoid,
                      routing.normalizes, routing.groups, bound),
          [=](Inputs& in) -> Run {
            const auto floats = [&](int64_t rows, int64_t columns, double within) {
              return in.matrix(rows, columns, within).to(at::kFloat).contiguous();
            };
            return [routing, logits = floats(tokens, routing.experts, bound),
                    bias = routing.sigmoid ? floats(1, routing.experts, 0.1)[0] : Tensor(),
                    by_score = routing.sigmoid ? Tensor() : floats(tokens, routing.experts, 1),
                    gate_gradients = floats(tokens * routing.chosen, 1, 1),
                    x = in.matrix(tokens, width), y = in.output(tokens, width),
                    z = in.output(tokens, width)] {
              const ops::Route taken = ops::route(logits, bias, routing);
              const Tensor plain = ops::spread(x, taken, Weighted::no);
              const Tensor weighted = ops::spread(x, taken, Weighted::yes);
              ops::combine(weighted, taken, Weighted::no, y);
              ops::combine(weighted, taken, Weighted::yes, z);
              const Tensor dots = scratch_like(gate_gradients);
              ops::row_dots(plain, weighted, dots);
              return Results{{"scores", taken.scores},
                             {"experts", taken.experts},
                             {"weights", taken.weights},
                             {"rows", taken.rows},
                             {"ends", taken.ends},
                             {"plain", plain},
                             {"weighted", weighted},
                             {"sum", y},
                             {"weighted sum", z},
                             {"dots", dots},
                             {"dlogits", ops::route_backward(logits, taken, gate_gradients,
                                                             by_score, x.scalar_type())}};
            };
          }};
}

struct GroupedShape {
  std::vector<int64_t> counts;
  int64_t inputs;
  int64_t outputs;
  int64_t rank;
  bool trained = true;
};

// All that an ExpertLinear does. The forward product goes in two calls, as with four-bit weights.
Case grouped(const GroupedShape& shape) {
  const int64_t runs = std::ssize(shape.counts);
  return {
      fmt::format("grouped {} runs {}x{} rank={} trained={}", runs, shape.inputs, shape.outputs,
                  shape.rank, shape.trained),
      [=](Inputs& in) -> Run {
        std::vector<int64_t> sums(runs);
        std::partial_sum(shape.counts.begin(), shape.counts.end(), sums.begin());
        const int64_t rows = sums.back();
        const int64_t border = round_up(shape.rank, 8);
        const auto stack = [&](int64_t height, int64_t width) {
          return in.matrix(runs * height, width, 0.2).contiguous().view({runs, height, width});
        };
        return [runs, ends = upload(sums, in.options().device()), x = in.matrix(rows, shape.inputs),
                w = stack(shape.outputs, shape.inputs), a = stack(border, shape.inputs),
                b = stack(shape.outputs, border), u = in.output(rows, border),
                y = in.output(rows, shape.outputs), dy = in.matrix(rows, shape.outputs),
                du = in.output(rows, border), dx = in.output(rows, shape.inputs),
                dw = shape.trained ? in.accumulator({runs, shape.outputs, shape.inputs}) : Tensor(),
                da = in.accumulator({runs, shape.rank, shape.inputs}),
                db = in.accumulator({shape.outputs, shape.rank, runs}).permute({2, 0, 1})] {
          ops::grouped_matmul(u, ends, {.term = {x, a.mT()}, .scale = 0.5});
          for_each_tile(runs, (runs + 1) / 2, [&](Tile some) {
            ops::grouped_matmul(
                y, ends,
                {.term = {x, some.of(w).mT()}, .added = {u, some.of(b).mT()}, .first = some.first});
          });
          ops::grouped_matmul(du, ends, {.term = {dy, b}, .scale = 0.5});
          ops::grouped_matmul(dx, ends, {.term = {dy, w}, .added = {du, a}});
          if (dw.defined()) ops::add_grouped_outer(dw, ends, dy, x);
          ops::add_grouped_outer(da, ends, du, x);
          ops::add_grouped_outer(db, ends, dy, u);
          return Results{{"u", u},   {"y", y},   {"du", du}, {"dx", dx},
                         {"dw", dw}, {"da", da}, {"db", db}};
        };
      }};
}

Case biased(const std::vector<int64_t>& counts, int64_t inputs, int64_t outputs) {
  const int64_t runs = std::ssize(counts);
  return {
      fmt::format("biased {} runs {}x{}", runs, inputs, outputs), [=](Inputs& in) -> Run {
        std::vector<int64_t> sums(runs);
        std::partial_sum(counts.begin(), counts.end(), sums.begin());
        const int64_t rows = sums.back();
        return
            [runs, ends = upload(sums, in.options().device()), x = in.matrix(rows, inputs),
             w = in.matrix(runs * outputs, inputs, 0.2).contiguous().view({runs, outputs, inputs}),
             biases = in.matrix(runs, outputs), y = in.output(rows, outputs),
             dy = in.matrix(rows, outputs), db = in.accumulator({runs, outputs}),
             dots = in.accumulator({rows, 1})] {
              for_each_tile(runs, (runs + 1) / 2, [&](Tile some) {
                ops::grouped_matmul(
                    y, ends,
                    {.term = {x, some.of(w).mT()}, .first = some.first, .biases = some.of(biases)});
              });
              ops::add_run_sums(db, ends, dy);
              ops::add_run_dots(dots, ends, dy, biases);
              return Results{{"y", y}, {"db", db}, {"dots", dots}};
            };
      }};
}

// From `least` to `most` rows each.
std::vector<int64_t> uneven(int64_t runs, int64_t least, int64_t most) {
  std::vector<int64_t> counts(runs);
  for (int64_t i = 0; i < runs; ++i)
    counts[i] = least + static_cast<int64_t>(RandomKey(3).bits(i) % (most - least + 1));
  return counts;
}

constexpr ops::Routing kQwen{.experts = 128, .chosen = 8, .normalizes = true};
constexpr ops::Routing kSuper{512, 22, /*sigmoid=*/true, /*normalizes=*/true, /*scale=*/5};
constexpr ops::Routing kInGroups{12, 3, true, true, 2.5, /*groups=*/3, /*kept_groups=*/2};

const Cases cases({.awkward =
                       {
                           {{{"route", takes::kernel},
                             {"spread", takes::kernel},
                             {"combine", takes::kernel},
                             {"row_dots", takes::kernel}},
                            {
                                route(1, 8, {.experts = 1, .chosen = 1}),
                                route(31, 40, {.experts = 6, .chosen = 2}),
                                route(33, 1032, {.experts = 33, .chosen = 2, .sigmoid = true}),
                                route(700, 64, kQwen),
                                route(33, 8, {.experts = 4, .chosen = 4, .normalizes = true}, 60),
                                route(33, 8, kSuper),
                                route(333, 8, kInGroups),
                            }},
                           {{{"route", takes::reference},
                             {"spread", takes::reference},
                             {"combine", takes::reference},
                             {"row_dots", takes::reference}},
                            {
                                route(333, 77, {.experts = 256, .chosen = 40, .normalizes = true}),
                            }},
                           {{{"grouped_matmul", takes::hopper_in_16_bits},
                             {"grouped_outer", takes::kernel_in_16_bits}},
                            {
                                grouped({{1}, 8, 8, 3}),
                                grouped({{0, 31, 0, 33, 128, 129, 0}, 40, 72, 16}),
                                grouped({{300, 1, 257}, 328, 520, 72}),
                                grouped({uneven(150, 0, 3), 264, 24, 8}),
                            }},
                           {{{"grouped_matmul", takes::reference},
                             {"grouped_outer", takes::reference}},
                            {
                                grouped({{300, 0, 257}, 333, 277, 8}),
                            }},
                           {{{"grouped_matmul", takes::hopper_in_16_bits},
                             {"run_sums", takes::kernel},
                             {"run_dots", takes::kernel}},
                            {
                                biased({0, 31, 0, 33, 128, 129, 0}, 40, 8),
                                biased({300, 1, 257}, 328, 520),
                                biased(uneven(150, 0, 3), 264, 72),
                            }},
                           {{{"grouped_matmul", takes::reference}, {"run_dots", takes::reference}},
                            {biased({300, 0, 257}, 333, 277)}},
                       },
                   .large = {
                       route(8192, 2048, kQwen),
                       grouped({uneven(128, 256, 768), 2048, 1536, 16, /*trained=*/false}),
                       grouped({uneven(128, 256, 768), 768, 2048, 16, /*trained=*/false}),
                       grouped({uneven(128, 256, 768), 768, 2048, 16}),
                   }});

}  // namespace
}  // namespace ftune
