#include <optional>

#include <fmt/ranges.h>

#include "ops/attention.hpp"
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
        const auto room = [&](const Tensor& like) {
          return in.output(like.size(0), like.size(1) * shape.size)
              .unflatten(1, {like.size(1), -1});
        };
        const ops::Attended y{room(heads.queries),
                              in.accumulator({shape.starts.back(), shape.heads})};
        const ops::Heads d{room(heads.queries), room(heads.keys), room(heads.values)};
        return [=, dy = draw(rows, shape.heads).contiguous()] {
          const ops::Visibility visibility{rows, keys, 0.11, shape.window};
          ops::attention(heads, visibility, y);
          if (shape.cached > 0) return Results{{"y", y.output}};
          ops::attention_backward(heads, visibility, y, dy, d);
          return Results{{"y", y.output}, {"dq", d.queries}, {"dk", d.keys}, {"dv", d.values}};
        };
      }};
}

const Cases cases({.awkward =
                       {
                           attention({{0, 1, 32, 65, 300}, 9, 3, 64}),
                           attention({{0, 31, 700}, 4, 1, 128}),
                           attention({{0, 33, 300}, 4, 4, 16, 7}),
                           attention({{0, 200}, 2, 1, 256, 150}),
                           attention({{0, 1}, 8, 2, 64, {}, 33}),
                           attention({{0, 1}, 8, 2, 64, 7, 33}),
                           attention({{0, 5}, 8, 2, 64, {}, 31}),
                       },
                   .large = {attention({{0, 2048, 4096, 6144, 8192}, 32, 8, 128})}});

}  // namespace
}  // namespace ftune
