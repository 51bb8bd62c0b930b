#include <limits>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "ops/attention.hpp"
#include "tensor/device.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

struct AttentionShape {
  std::vector<std::int32_t> starts;
  int64_t heads;
  int64_t kv_heads;
  int64_t size;
  std::optional<int64_t> window;
  std::int32_t cached = 0;  // Extra keys before the last segment.
  bool poisoned = false;    // Whether the second segment is all NaN, and left out of the results.
  bool shared = false;      // Whether the first segment is the parent of all the others.
  bool sinks = false;
  bool causal = true;
  std::vector<Tile> runs;
  bool backward = true;
};

// Segments of lengths 1, 2, ... `longest`, `rounds` times over.
std::vector<std::int32_t> staircase(int longest, int rounds) {
  std::vector<std::int32_t> starts{0};
  for (int i = 0; i < longest * rounds; ++i) starts.push_back(starts.back() + i % longest + 1);
  return starts;
}

Segments keys_of(const AttentionShape& shape, at::Device device) {
  std::vector<std::int32_t> starts = shape.starts;
  starts.back() += shape.cached;
  if (!shape.shared) return {starts, device};
  std::vector<int64_t> sources;
  const auto add = [&](std::size_t segment) {
    for (int64_t row = shape.starts[segment]; row < shape.starts[segment + 1]; ++row)
      sources.push_back(row);
  };
  for (std::size_t segment = 0; segment + 1 < starts.size(); ++segment) {
    if (segment > 0) add(0);
    add(segment);
    starts[segment + 1] = static_cast<std::int32_t>(sources.size());
  }
  Segments keys(starts, device);
  keys.sources = upload(sources, device);
  return keys;
}

Case attention(const AttentionShape& shape) {
  return {
      fmt::format("attention {} in {} segments {}/{}x{} window={} cached={} poisoned={} shared={} "
                  "sinks={} causal={} runs={} backward={}",
                  shape.starts.back(), shape.starts.size() - 1, shape.heads, shape.kv_heads,
                  shape.size, shape.window.value_or(0), shape.cached, shape.poisoned, shape.shared,
                  shape.sinks, shape.causal, shape.runs.size(), shape.backward),
      [=](Inputs& in) -> Run {
        const Segments rows(shape.starts, in.options().device());
        const Segments keys = keys_of(shape, in.options().device());
        const Segments& given = shape.shared ? rows : keys;
        const auto fill_poisoned = [=](const Tensor& tensor, double value) {
          if (shape.poisoned) tensor.slice(0, shape.starts[1], shape.starts[2]).fill_(value);
          return tensor;
        };
        const auto draw = [&](const Segments& segments, int64_t heads) {
          const Tensor drawn = in.matrix(segments.starts.back(), heads * shape.size, 2);
          return fill_poisoned(drawn, std::numeric_limits<double>::quiet_NaN())
              .unflatten(1, {heads, -1});
        };
        const ops::Heads heads{draw(rows, shape.heads), draw(given, shape.kv_heads),
                               draw(given, shape.kv_heads),
                               shape.sinks ? in.matrix(1, shape.heads, 6)[0] : Tensor()};
        const auto room = [&](const Tensor& like) {
          return in.output(like.size(0), like.size(1) * shape.size)
              .unflatten(1, {like.size(1), -1});
        };
        const ops::AttentionOutput y{room(heads.queries),
                                     in.accumulator({shape.starts.back(), shape.heads})};
        const ops::Heads d{room(heads.queries), room(heads.keys), room(heads.values),
                           shape.sinks ? in.accumulator({shape.heads}) : Tensor()};
        const Tensor reach = shape.runs.empty() ? Tensor()
                                                : reach_within(shape.runs, shape.starts.back(),
                                                               in.options().device());
        return [=, dy = draw(rows, shape.heads).contiguous()] {
          const ops::AttentionMask masking{rows, keys, 0.11, shape.window, shape.causal, reach};
          ops::attention(heads, masking, y);
          if (!shape.backward) return Results{{"y", y.output}};
          ops::attention_backward(heads, masking, y, dy, d);
          Results results{{"y", y.output}, {"dq", d.queries}, {"dk", d.keys}, {"dv", d.values}};
          for (const NamedTensor& result : results) fill_poisoned(result.tensor, 0);
          results.push_back({"dsinks", d.sinks});
          return results;
        };
      }};
}

Case with_sinks(AttentionShape shape) {
  shape.sinks = true;
  return attention(shape);
}

Case among_all(AttentionShape shape, bool backward = true) {
  shape.causal = false;
  shape.backward = backward;
  return attention(shape);
}

Case with_runs(AttentionShape shape, std::vector<Tile> runs) {
  shape.runs = std::move(runs);
  return attention(shape);
}

// Among others: one that starts a segment, one that ends it, one of one row, and two that meet.
Case with_awkward_runs(int64_t size, std::optional<int64_t> window, bool shared = false) {
  return with_runs({{0, 430, 431, 800}, 4, 2, size, window, 0, false, shared},
                   {{0, 17}, {100, 280}, {380, 3}, {400, 1}, {440, 129}, {736, 64}});
}

const Cases looking_ahead(
    {.awkward = {{{{"attention", takes::hopper_in_16_bits}},
                  {
                      among_all({{0, 3136}, 2, 2, 64}),
                      among_all({{0, 2521}, 3, 3, 72}),
                      among_all({{0, 450}, 144, 72, 16}),  // Several waves of pieces.
                      // The first step has one key, so later ones have far higher scores.
                      among_all({{0, 129, 386, 1411}, 2, 2, 64}),
                      among_all({{0, 129, 386, 1411}, 2, 2, 72}),
                      among_all({{0, 200}, 2, 1, 64, {}, 333}),
                      among_all({{0, 200}, 2, 1, 64, 150, 333}),
                      among_all({{0, 1, 32, 65, 257, 450, 900}, 4, 2, 64}),
                      among_all({staircase(12, 4), 8, 8, 72}),
                      among_all({{0, 150, 171, 300}, 2, 2, 64, {}, 0, true}),
                      among_all({{0, 150, 171, 300}, 2, 2, 72, {}, 0, true}),
                      among_all({{0, 40, 240}, 2, 1, 128, 150, 333}),
                      among_all({{0, 77, 170}, 3, 3, 16}),
                      among_all({{0, 77, 170}, 2, 1, 136}),
                      with_awkward_runs(64, {}),
                      with_awkward_runs(64, 70, true),
                      with_awkward_runs(128, 150),
                      with_awkward_runs(128, {}, true),
                      with_awkward_runs(256, {}),
                      with_awkward_runs(256, 70, true),
                      with_runs({{0, 40, 240}, 2, 1, 256, 150, 333}, {{40, 70}, {150, 80}}),
                      with_runs({{0, 150, 171, 300}, 2, 2, 256, {}, 0, true},
                                {{90, 60}, {171, 50}}),
                      with_runs({{0, 700, 2100}, 2, 1, 256, 512}, {{5, 256}, {900, 1120}}),
                  }},
                 {{{"attention", takes::kernel_in_16_bits}},
                  {
                      among_all({{0, 1, 18, 51, 300}, 2, 1, 264}),
                      with_awkward_runs(32, 70),
                      with_awkward_runs(72, {}, true),
                      with_awkward_runs(200, 150),
                      with_awkward_runs(512, 70, true),
                  }},
                 {{{"attention", takes::reference}},
                  {
                      among_all({{0, 40, 2600}, 4, 2, 20}),
                      with_runs({{0, 2300}, 4, 4, 20, 700, 333}, {{0, 9}, {1400, 800}}),
                  }}},
     .large = {
         among_all({{0, 3136}, 16, 16, 64}, /*backward=*/false),
         among_all({{0, 3136, 6272, 9408, 12544}, 16, 16, 64}, /*backward=*/false),
         among_all({{0, 3136}, 16, 16, 64}),
         among_all({{0, 4096}, 16, 16, 72}, /*backward=*/false),
         among_all({{0, 4096}, 16, 16, 72}),
         with_runs({{0, 2048, 4096, 6144, 8192}, 16, 4, 256},
                   {{9, 256}, {2100, 256}, {4500, 256}, {7000, 256}}),
     }});

const Cases cases({.awkward =
                       {
                           {{{"attention", takes::hopper_in_16_bits}},
                            {
                                attention({{0, 1, 32, 65, 300}, 9, 3, 64}),
                                attention({{0, 31, 700}, 4, 1, 128}),
                                attention({{0, 1}, 8, 2, 64, {}, 33}),
                                attention({{0, 1}, 8, 2, 64, 7, 33}),
                                attention({{0, 5}, 8, 2, 64, {}, 31}),
                                attention({{0, 128, 257, 512, 513}, 2, 2, 128}),
                                attention({{0, 70, 600}, 3, 1, 64, 200}),
                                attention({{0, 500}, 2, 1, 128, 129}),
                                attention({{0, 40, 240}, 2, 1, 128, 150, 333}),
                                attention({{0, 40, 240}, 2, 1, 64, {}, 333}),
                                attention({{0, 700, 2048}, 4, 2, 64}),  // The last of kFewKeys.
                                attention({{0, 700, 2049}, 4, 2, 64}),
                                attention({{0, 700, 701, 1500, 2100}, 6, 2, 128, 300}),
                                attention({{0, 700, 701, 850, 883}, 4, 2, 64, {}, 0, false, true}),
                                attention({{0, 33}, 18, 9, 128}),
                                attention({{0, 200}, 2, 1, 256, 150}),
                                attention({{0, 1, 34, 700, 2100}, 2, 1, 256}),
                                attention({staircase(12, 4), 8, 4, 256}),
                                attention({{0, 150, 171, 300}, 2, 2, 256, {}, 0, true}),
                                attention({{0, 300, 301, 450}, 4, 2, 256, 70, 0, false, true}),
                                attention({staircase(12, 4), 8, 4, 64}),
                                attention({staircase(12, 4), 8, 4, 128}),
                                attention({{0, 150, 171, 300}, 2, 1, 64, {}, 0, true}),
                                attention({{0, 150, 171, 300}, 2, 1, 128, 90, 0, true}),
                                attention({{0, 300, 301, 450, 483}, 4, 2, 128, {}, 0, false, true}),
                                attention({{0, 300, 301, 450, 483}, 4, 2, 64, 70, 0, false, true}),
                                with_sinks({{0, 1, 32, 65, 400}, 16, 2, 64, 128}),
                                with_sinks({{0, 300, 301, 450}, 16, 8, 128, {}, 0, false, true}),
                            }},
                           {{{"attention", takes::kernel_in_16_bits}},
                            {
                                attention({{0, 33, 300}, 4, 4, 16, 7}),

                                attention({{0, 77, 170}, 2, 1, 32}),
                                attention({{0, 77, 170}, 3, 3, 96}),
                                attention({{0, 77, 170}, 2, 1, 200}),
                                attention({{0, 1000, 2100}, 2, 1, 200}),
                                attention({{0, 150, 171, 2100}, 2, 1, 32, 90, 0, true}),
                                attention({{0, 7, 200, 202}, 2, 1, 32, {}, 0, false, true}),
                                with_sinks({{0, 77, 170}, 16, 4, 32}),
                                attention({{0, 1, 18, 51, 300}, 4, 2, 512}),
                                attention({{0, 40, 240}, 2, 2, 512, 150, 333}),
                                attention({{0, 700, 2100}, 2, 1, 264}),
                                attention({{0, 150, 171, 300}, 2, 1, 512, 90, 0, true}),
                                with_sinks({{0, 70, 71, 120}, 16, 2, 448, {}, 0, false, true}),
                            }},
                           {{{"attention", takes::reference}},
                            {
                                // On a GPU, the reference cuts these into pieces.
                                attention({{0, 40, 2600}, 4, 2, 20}),
                                attention({{0, 2300}, 4, 4, 20, 700, 333}),
                                attention({{0, 2100, 2101, 2300}, 4, 2, 12, {}, 0, false, true}),
                                attention({{0, 300}, 2, 1, 520}),
                                with_sinks({{0, 40, 1500}, 16, 2, 20, 700}),
                            }},
                       },
                   .large = {
                       attention({{0, 2048, 4096, 6144, 8192}, 32, 8, 64}),
                       attention({{0, 2048, 4096, 6144, 8192}, 32, 8, 128}),
                       attention({staircase(127, 1), 32, 8, 128}),
                       attention({{0, 2048, 4096, 6144, 8192}, 16, 4, 256}),
                       attention({{0, 2048, 4096, 6144, 8192}, 8, 2, 512}),
                   }});

}  // namespace
}  // namespace ftune
