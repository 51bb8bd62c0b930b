#include "ops/cpu_matmul.hpp"

#include <array>
#include <cmath>

#include <ATen/Parallel.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "tests/devices.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {

TEST_CASE("blocked products are right in every layout, and alike on any number of threads") {
  using Shape = std::array<std::int64_t, 3>;
  const Shape shape =
      GENERATE(Shape{1, 1, 1}, Shape{1, 577, 200}, Shape{200, 1, 70}, Shape{130, 600, 1},
               Shape{64, 33, 65}, Shape{223, 1231, 135}, Shape{3100, 5, 66});
  const int transposes = GENERATE(range(0, 8));
  const ops::Blend blend = GENERATE(ops::Blend{}, ops::Blend{0.3, 1}, ops::Blend{1, -2});
  const auto [rows, inner, columns] = shape;
  CAPTURE(shape, transposes, blend.scale, blend.keep);

  Inputs in(at::kFloat);
  const auto draw = [&](std::int64_t height, std::int64_t width, int which) {
    return (transposes & which) != 0 ? in.matrix(width, height).t() : in.matrix(height, width);
  };
  const Tensor left = draw(rows, inner, 1);
  const Tensor right = draw(inner, columns, 2);
  const Tensor output = draw(rows, columns, 4);
  const Tensor before = output.clone();
  if (blend.keep == 0) before.fill_(NAN);
  const Tensor expected =
      before.to(at::kDouble)
          .addmm(left.to(at::kDouble), right.to(at::kDouble), blend.keep, blend.scale);

  const int usual = at::get_num_threads();
  std::vector<Tensor> results;
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    ops::blocked_matmul(output.copy_(before), left, right, blend);
    results.push_back(output.clone());
  }
  at::set_num_threads(usual);
  CHECK(relative_error(results[0], expected) < 1e-6);
  CHECK(results[0].equal(results[1]));
}

}  // namespace ftune
