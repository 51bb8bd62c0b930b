#include <cmath>
#include <numeric>

#include <ATen/ops/arange.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fmt/ranges.h>

#include "kernels/kv_cache.hpp"
#include "ops/kv_cache.hpp"
#include "ops/rope.hpp"
#include "ops/sample.hpp"
#include "ops/spans.hpp"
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

Tensor count_to(Inputs& in, int64_t end) { return at::arange(end, in.options().dtype(at::kLong)); }

Tensor draw_heads(Inputs& in, int64_t rows, int64_t heads, int64_t size, double bound = 1) {
  return in.matrix(rows, heads * size, bound).unflatten(1, {heads, size});
}

// The sequences' pages are interleaved, and the slots that none has are NaN. All rows but the last
// share their first `shared` pages, which is less than any of them has.
ops::PagedKv filled_cache(Inputs& in, HeadShape shape, const std::vector<int64_t>& lengths,
                          int64_t shared = 0) {
  const int64_t rows = std::ssize(lengths);
  const int64_t width = std::ranges::max(lengths) / kPageTokens + 2;
  const auto blank = [&] {
    return in.output(rows * width * kPageTokens, shape.kv_heads * shape.size)
        .unflatten(1, {-1, shape.size})
        .contiguous();
  };
  const Tensor table = count_to(in, rows * width).view({width, rows}).t().contiguous();
  table.slice(0, 1, -1).slice(1, 0, shared).copy_(table[0].slice(0, 0, shared).clone());
  std::vector<int64_t> starts;
  std::vector<ops::Extent> extents;
  for (int64_t row = 0; row < rows; ++row) {
    const bool shares = shared > 0 && row + 1 < rows;
    starts.push_back(shares ? 3 : row * 7 % kPageTokens);
    // As if for a few more steps.
    extents.push_back({starts[row], starts[row] + lengths[row] + row % 2 * 200,
                       shares ? shared * kPageTokens : 0});
  }
  const at::Device device = in.options().device();
  ops::PagedKv paged{
      {blank(), blank()},
      {table, upload(starts, device), upload(ops::span_table(extents, rows), device)},
      upload(lengths, device) - 1};
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t length = lengths[row];
    const ops::PageTable own{table[row].expand({length, -1}),
                             paged.table.starts[row].repeat({length})};
    const Tensor keys = draw_heads(in, length, shape.kv_heads, shape.size);
    ops::store_in_kv_cache(keys, draw_heads(in, length, shape.kv_heads, shape.size),
                           {paged.pages, own, count_to(in, length)});
  }
  return paged;
}

Case pages(HeadShape shape, const std::vector<int64_t>& lengths, std::optional<int64_t> window = {},
           int64_t shared = 0) {
  const int64_t rows = std::ssize(lengths);
  return {fmt::format("pages {}/{}x{} sinks={} window={} shared={} {} rows from {}", shape.heads,
                      shape.kv_heads, shape.size, shape.sinks, window.value_or(0), shared, rows,
                      lengths.front()),
          [=](Inputs& in) -> Run {
            return
                [=, paged = filled_cache(in, shape, lengths, shared),
                 queries = draw_heads(in, rows, shape.heads, shape.size, 4),
                 output = in.output(rows, shape.heads * shape.size).unflatten(1, {-1, shape.size}),
                 sinks = shape.sinks ? in.matrix(1, shape.heads, 9)[0] : Tensor()] {
                  ops::paged_attention(queries, paged, 0.2, window, output, sinks);
                  return Results{{"output", output}};
                };
          }};
}

// The first `normed` of the queries, keys and values have a norm.
Case rope_into_cache(HeadShape shape, const std::vector<int64_t>& lengths, int64_t pairs,
                     int normed) {
  return {
      fmt::format("rope_into_cache {}/{}x{} pairs={} normed={}", shape.heads, shape.kv_heads,
                  shape.size, pairs, normed),
      [=](Inputs& in) -> Run {
        const ops::PagedKv paged = filled_cache(in, shape, lengths);
        const Tensor frequencies = in.vector(pairs).to(at::kFloat);
        std::vector<ops::Unrotated> parts;
        for (int i = 0; i < 3; ++i) {
          const ops::Norm norm{.weight = i < normed ? in.vector(shape.size) : Tensor(),
                               .epsilon = 1e-3};
          parts.push_back({draw_heads(in, std::ssize(lengths),
                                      i == 0 ? shape.heads : shape.kv_heads, shape.size),
                           {paged.positions, frequencies.slice(0, 0, i < 2 ? pairs : 0), norm}});
        }
        return [=] {
          return Results{{"queries", ops::rope_into_cache(parts[0], parts[1], parts[2], paged)},
                         {"keys", paged.pages.keys.nan_to_num()},
                         {"values", paged.pages.values.nan_to_num()}};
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
                  pages({8, 2, 128}, {300, 200, 190, 191, 250, 192, 193, 400, 194, 195, 90}, {},
                        11),
                  pages({6, 2, 64}, {150, 170, 165, 200, 151, 152, 153, 5}, 30, 9),
                  pages({22, 2, 80}, {70, 100, 65, 66, 290}, {}, 4),
                  pages({1, 1, 16}, {40'000}),
                  pages({4, 1, 16}, std::vector<int64_t>(40, 1700), {}, 100),
              }},
             {{{"store_in_kv_cache", takes::kernel}, {"rope_into_cache", takes::kernel}},
              {
                  rope_into_cache({9, 3, 64}, {1, 31, 33, 17, 60}, 32, 0),
                  rope_into_cache({32, 8, 128}, {5, 16}, 64, 2),
                  rope_into_cache({4, 1, 512}, {5, 16}, 16, 3),
              }},
             {{{"store_in_kv_cache", takes::kernel}, {"rope_into_cache", takes::reference}},
              {
                  rope_into_cache({4, 2, 12}, {5, 40}, 6, 2),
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
         },
     .large = {
         pages({32, 8, 128}, std::vector<int64_t>(32, 768)),
         sample(32, 128'256, {}),
         sample(32, 128'256, {.top_k = 50, .top_p = 0.9}),
     }});

}  // namespace

TEST_CASE("spans cover each row's slots once, and a shared prompt once for eight rows") {
  const int64_t rows = GENERATE(1, 9, 32, 250);
  const int64_t length = GENERATE(1, 300, 30'000);
  std::vector<ops::Extent> extents(rows);
  for (int64_t row = 0; row < rows; ++row) extents[row] = {5, 512 + length + row, 512, row / 8};
  const std::vector<int64_t> table = ops::span_table(extents, rows + 3);
  const ops::SpanLimits limits(rows + 3);
  REQUIRE(std::ssize(table) == limits.table_size);

  std::vector<int64_t> next(rows);
  std::vector<int64_t> counts(rows + 3);
  int64_t read = 0;
  for (const kernels::Span& span :
       std::span(reinterpret_cast<const kernels::Span*>(&table[rows + 3]), limits.in_all)) {
    if (span.rows > 0) read += span.last + 1 - span.first;
    for (int64_t row = span.first_row; row < span.first_row + span.rows; ++row) {
      REQUIRE(std::exchange(next[row], span.last + 1) == span.first);
      REQUIRE(counts[row]++ == span.number);
    }
  }
  CHECK(std::ranges::equal(next, extents, {}, {}, &ops::Extent::end));
  CHECK(std::ranges::equal(counts, std::span(table).first(rows + 3)));
  CHECK(std::ranges::max(counts) <= limits.each_row);
  CHECK(read == std::reduce(next.begin(), next.end()) - 512 * (rows - (rows + 7) / 8));
}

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
