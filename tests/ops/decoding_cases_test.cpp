#include <cmath>
#include <numeric>

#include <ATen/ops/arange.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fmt/ranges.h>

#include "kernels/kv_cache.hpp"
#include "ops/four_bit_product.hpp"
#include "ops/kv_cache.hpp"
#include "ops/sample.hpp"
#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using kernels::kPageTokens;
using std::int64_t;

struct HeadShape {
  int64_t heads;
  int64_t kv_heads;
  int64_t size;
  bool sinks = false;
};

// The sequences' pages are interleaved, and the slots that none has are NaN.
Case pages(HeadShape shape, const std::vector<int64_t>& lengths,
           std::optional<int64_t> window = {}) {
  return {
      fmt::format("pages {}/{}x{} sinks={} window={} {} rows from {}", shape.heads, shape.kv_heads,
                  shape.size, shape.sinks, window.value_or(0), lengths.size(), lengths.front()),
      [=](Inputs& in) -> Run {
        const int64_t rows = std::ssize(lengths);
        const int64_t width = std::ranges::max(lengths) / kPageTokens + 2;
        const auto count_to = [&](int64_t end) {
          return at::arange(end, in.options().dtype(at::kLong));
        };
        const auto by_head = [&](const Tensor& flat) {
          return flat.unflatten(1, {-1, shape.size});
        };
        const auto blank = [&] {
          return by_head(in.output(rows * width * kPageTokens, shape.kv_heads * shape.size))
              .contiguous();
        };
        const ops::PagedKv paged{{blank(), blank()},
                                 {count_to(rows * width).view({width, rows}).t().contiguous(),
                                  in.integers(rows, kPageTokens)},
                                 upload(lengths, in.options().device()) - 1};
        for (int64_t row = 0; row < rows; ++row) {
          const int64_t length = lengths[row];
          const ops::PageTable own{paged.table.pages[row].expand({length, -1}),
                                   paged.table.starts[row].repeat({length})};
          const auto draw = [&] { return by_head(in.matrix(length, shape.kv_heads * shape.size)); };
          const Tensor keys = draw();
          ops::store_in_kv_cache(keys, draw(), {paged.pages, own, count_to(length)});
        }
        return [=, queries = by_head(in.matrix(rows, shape.heads * shape.size, 4)),
                output = by_head(in.output(rows, shape.heads * shape.size)),
                sinks = shape.sinks ? in.matrix(1, shape.heads, 9)[0] : Tensor()] {
          ops::paged_attention(queries, paged, 0.2, window, output, sinks);
          return Results{{"output", output}};
        };
      }};
}

ops::Sampled draw_from(const Tensor& products, const kernels::Filters& filters,
                       const ops::OutputLayer& layer = {}) {
  const Tensor numbers = at::arange(products.size(0), products.options().dtype(at::kLong));
  ops::Sampled drawn{numbers.clone(), numbers.to(at::kFloat)};
  ops::sample(products, layer, filters, {numbers.remainder(7), numbers}, drawn);
  return drawn;
}

Case sample(int64_t rows, int64_t vocabulary, kernels::Filters filters, double cap = 0) {
  return {fmt::format("sample {}x{} t={} k={} p={} min={} cap={}", rows, vocabulary,
                      filters.temperature, filters.top_k, filters.top_p, filters.min_p, cap),
          [=](Inputs& in) -> Run {
            return [=, products = in.matrix(rows, vocabulary, 24)] {
              const ops::Sampled drawn = draw_from(products, filters, {.scale = 0.5, .cap = cap});
              return Results{{"ids", drawn.ids}, {"log-probabilities", drawn.log_probabilities}};
            };
          }};
}

// Of random codes and tables.
Case product(int64_t rows, int64_t inputs, const std::vector<int64_t>& outputs, int64_t border,
             ops::Scales scales = ops::Scales::nested, int64_t block_size = 64) {
  return {fmt::format("four_bit_product {}x{}+{}x{} block={}", rows, inputs, border, outputs,
                      block_size),
          [=](Inputs& in) -> Run {
            std::vector<ops::FourBit> parts;
            for (const int64_t count : outputs) {
              const ops::FourBit& weight = parts.emplace_back(
                  ops::empty_four_bit(count, inputs, block_size, scales, in.options().device()));
              for (const Tensor& part : {weight.codes, weight.table, weight.scales,
                                         weight.group_maxima, weight.scale_table, weight.offset}) {
                if (!part.defined()) continue;
                part.view(-1).copy_(part.is_floating_point() ? in.vector(part.numel())
                                                             : in.integers(part.numel(), 256));
              }
            }
            const int64_t width = std::reduce(outputs.begin(), outputs.end());
            const bool keeps = border == 0;
            return [=, input = in.matrix(rows, inputs + border),
                    dense = border > 0 ? in.matrix(width, border) : Tensor(),
                    output = keeps ? in.matrix(rows, width) : in.output(rows, width)] {
              ops::four_bit_product(output, input, parts, dense, {0.5, keeps ? 2.0 : 0});
              return Results{{"output", output}};
            };
          }};
}

const Cases cases(
    {.awkward =
         {
             {{{"store_in_kv_cache", takes::kernel}, {"paged_attention", takes::reference}},
              {
                  pages({4, 2, 12}, {5, 40}, 7),
                  pages({9, 3, 20}, {1, 600, 257}),
                  pages({9, 3, 20, /*sinks=*/true}, {1, 600, 257}),
              }},
             {{{"store_in_kv_cache", takes::kernel}, {"paged_attention", takes::kernel_in_16_bits}},
              {
                  pages({1, 1, 8}, {1}),
                  pages({9, 3, 64}, {1, 31, 33, 256, 600}),
                  pages({8, 2, 128}, {700, 17, 257}),
                  pages({22, 2, 80}, {700, 3, 290}, 40),
                  pages({2, 2, 256}, {33, 520}, 300),
                  pages({8, 2, 512}, {33, 520}),
                  pages({2, 1, 328}, {1, 300}),
                  pages({16, 2, 64, /*sinks=*/true}, {1, 33, 520}, 128),
              }},
             {{{"sample", takes::kernel}},
              {
                  sample(1, 1, {}),
                  sample(5, 31, {.temperature = 0}),
                  sample(5, 49155, {.temperature = 0}),
                  sample(33, 1025, {.temperature = 0.6}, 30),
                  sample(5, 49155, {.top_k = 50}),
                  sample(5, 33, {.temperature = 3, .top_k = 50}),
                  sample(5, 49155, {.top_p = 0.7}),
                  sample(5, 33, {.top_p = 0}),
                  sample(33, 1025, {2, 100, 0.9, 0.5}),
              }},
             {{{"four_bit_product", takes::reference}},
              {
                  product(3, 40, {5, 7}, 16),
              }},
             {{{"four_bit_product", takes::kernel_in_16_bits}},
              {
                  product(1, 64, {1}, 0),
                  product(31, 576, {64, 33, 31}, 64),
                  product(33, 2176, {40, 40}, 384),
                  product(8, 1088, {33}, 0, ops::Scales::plain, 256),
              }},
         },
     .large = {
         pages({32, 8, 128}, std::vector<int64_t>(32, 768)),
         sample(32, 128'256, {}),
         sample(32, 128'256, {.top_k = 50, .top_p = 0.9}),
         product(32, 4096, {14336, 14336}, 64),
         product(32, 14336, {4096}, 64),
     }});

}  // namespace

TEMPLATE_TEST_CASE("tokens are drawn as often as the stated distribution says", "", Cpu, Gpu) {
  constexpr int64_t kDraws = 6000;
  const std::vector<float> chances{0.05, 0.4, 0, 0.25, 0.02, 0.18, 0.1};
  const auto [filters, weights] = GENERATE(table<kernels::Filters, std::vector<double>>({
      {{}, {5, 40, 0, 25, 2, 18, 10}},
      {{.temperature = 0.5}, {25, 1600, 0, 625, 4, 324, 100}},
      {{.temperature = 0}, {0, 1, 0, 0, 0, 0, 0}},
      {{.top_k = 2}, {0, 40, 0, 25, 0, 0, 0}},
      {{.top_p = 0.8}, {0, 40, 0, 25, 0, 18, 0}},
      {{.min_p = 0.2}, {0, 40, 0, 25, 0, 18, 10}},
      // Of the 0.83 that top-k leaves, the first two have 78%.
      {{.top_k = 3, .top_p = 0.75}, {0, 40, 0, 25, 0, 0, 0}},
  }));
  const Tensor logits = upload(chances, TestType::open(Precision::fp32).device()).log();
  const ops::Sampled drawn = draw_from(logits.repeat({kDraws, 1}), filters);

  const Tensor found = drawn.ids.cpu().bincount({}, std::ssize(chances));
  const Tensor shares = upload(weights, at::kCPU) / std::reduce(weights.begin(), weights.end());
  const Tensor deviation = (kDraws * shares * (1 - shares)).sqrt();
  CHECK(((found - kDraws * shares).abs() <= 4 * deviation).all().item<bool>());
  const Tensor unfiltered = logits / (filters.temperature > 0 ? filters.temperature : 1);
  CHECK(relative_error(drawn.log_probabilities,
                       unfiltered.log_softmax(0).index_select(0, drawn.ids)) < 1e-5);
}

TEMPLATE_TEST_CASE("logits that aren't finite give a NaN and a valid id", "", Cpu, Gpu) {
  const Tensor products = Inputs(TestType::open(Precision::bf16)).matrix(4, 2000);
  products[0][1999].fill_(NAN);
  products[1][7].fill_(INFINITY);
  products[2].fill_(-INFINITY);
  const ops::Sampled drawn = draw_from(products, {.top_k = 5, .top_p = 0.5});
  CHECK(drawn.log_probabilities.slice(0, 0, 3).isnan().all().item<bool>());
  CHECK_FALSE(drawn.ids.slice(0, 0, 3).any().item<bool>());
  CHECK(drawn.log_probabilities[3].item<float>() < 0);
}

}  // namespace ftune
