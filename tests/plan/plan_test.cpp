#include "plan/plan.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

namespace ftune {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;

PlanRequest request(std::int64_t gibibytes, std::int64_t longest) {
  return {.footprint = {.state = 4096 * kMebibyte, .saved_per_token = kMebibyte},
          .on_gpu = true,
          .memory = gibibytes << 30,
          .longest_example = longest};
}

}  // namespace

TEST_CASE("a micro-batch holds the longest example, and no more than fits") {
  CHECK(make_plan(request(80, 100)).most_tokens == 8192);
  CHECK(make_plan(request(80, 20'000)).most_tokens == 20'000);
  CHECK(make_plan(request(8, 100)).most_tokens == 2560);
}

TEST_CASE("when nothing fits, the message gives a length that would") {
  CHECK_THROWS_WITH(make_plan(request(8, 4096)),
                    Catch::Matchers::ContainsSubstring("model.max_seq_length: 2560"));
  CHECK_THROWS_WITH(make_plan(request(4, 16)), Catch::Matchers::ContainsSubstring("smaller model"));
}

TEST_CASE("examples are cut in order, by tokens and by count") {
  const std::vector<std::int64_t> lengths{6, 4, 1, 10, 1, 1, 1, 1};
  CHECK(cut(lengths, {.most_tokens = 10, .most_examples = 3}) ==
        std::vector<MicroBatch>{{0, 2}, {2, 1}, {3, 1}, {4, 3}, {7, 1}});
}

}  // namespace ftune
