#include "ops/attention.hpp"

#include <array>

#include <ATen/ops/empty.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

// y, dq, dk and dv for one segment. `room(like)` gives a place for each.
template <typename Room>
std::vector<Tensor> attend(const ops::Heads& heads, const Tensor& dy, Room room) {
  const auto segment = [](const Tensor& tensor) {
    return Segments({0, static_cast<std::int32_t>(tensor.size(0))}, tensor.device());
  };
  const Segments rows = segment(heads.queries);
  const Segments keys = segment(heads.keys);
  const ops::AttentionMask masking{rows, keys, 0.25, {}};
  const ops::AttentionOutput y{room(dy), dy.new_empty({dy.size(0), dy.size(1)}, at::kFloat)};
  const ops::Heads d{room(heads.queries), room(heads.keys), room(heads.values)};
  ops::attention(heads, masking, y);
  ops::attention_backward(heads, masking, y, dy, d);
  return {y.output, d.queries, d.keys, d.values};
}

}  // namespace

// The last keys are seen by the last queries alone, so the reference needs only those queries.
TEST_CASE("attention is right at the end of 100,000 tokens, more than 2^31 elements in") {
  constexpr std::int64_t kTokens = 100'000;
  constexpr std::int64_t kStride = 22'008;
  constexpr std::int64_t kChecked = 300;
  const std::int64_t size = GENERATE(64, 128);
  const Tensor storage = at::empty({kTokens, kStride}, Gpu::open(Precision::fp16));
  std::int64_t used = 0;
  const auto room = [&](const Tensor& like) {
    const std::int64_t width = like.size(1) * size;
    used += width;
    return storage.narrow(1, used - width, width).unflatten(1, {-1, size});
  };
  const auto place = [&](const Tensor& tensor) { return room(tensor).copy_(tensor); };
  const auto last = [&](const Tensor& tensor) { return tensor.slice(0, -kChecked); };

  Inputs inputs(at::kFloat);
  const auto draw = [&](std::int64_t heads) {
    return inputs.matrix(kTokens, heads * size, 2).unflatten(1, {heads, size});
  };
  const ops::Heads heads{draw(2), draw(1), draw(1)};
  const Tensor dy = draw(2);

  const auto expected = attend({last(heads.queries), heads.keys, heads.values}, last(dy),
                               [](const Tensor& like) { return like.new_empty(like.sizes()); });
  const auto actual =
      attend({place(heads.queries), place(heads.keys), place(heads.values)}, place(dy), room);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    INFO("head size " << size << ", result " << i);
    CHECK(relative_error(last(actual[i]), last(expected[i])) < 2.5e-3);
  }
}

TEMPLATE_TEST_CASE("a run of rows that see one another changes no bit of another segment", "", Cpu,
                   Gpu) {
  const std::int64_t size = GENERATE(32, 64, 128, 256, 512);
  const std::int64_t window = GENERATE(1000, 70);
  CAPTURE(size, window);
  Inputs in(TestType::open(Precision::automatic));
  const Segments rows({0, 300, 400}, in.options().device());
  const auto draw = [&](std::int64_t heads) {
    return in.matrix(400, heads * size, 2).unflatten(1, {heads, size});
  };
  const ops::Heads heads{draw(2), draw(1), draw(1)};
  const Tensor dy = draw(2);
  const auto results = [&](const Tensor& reach) {
    const ops::AttentionMask masking{rows, rows, 0.25, window, /*causal=*/true, reach};
    const ops::AttentionOutput y{draw(2), in.accumulator({400, 2})};
    const ops::Heads d{draw(2), draw(1), draw(1)};
    ops::attention(heads, masking, y);
    ops::attention_backward(heads, masking, y, dy, d);
    return std::array{y.output, d.queries, d.keys, d.values};
  };

  const Tile text{0, 300};
  const Tile picture{310, 64};
  const auto without = results({});
  const auto with = results(reach_within(std::array{picture}, 400, in.options().device()));
  for (std::size_t i = 0; i < with.size(); ++i) {
    INFO("result " << i);
    CHECK(text.of(with[i]).equal(text.of(without[i])));
    CHECK_FALSE(picture.of(with[i]).equal(picture.of(without[i])));
  }
}

}  // namespace ftune
