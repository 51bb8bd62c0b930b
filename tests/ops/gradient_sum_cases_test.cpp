#include <fmt/format.h>

#include "ops/gradient_sum.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

GradientSum new_sum(Inputs& in, at::IntArrayRef shape) {
  const Tensor values = in.accumulator(shape).to(at::kBFloat16);
  return {values, values.new_ones({}, at::kLong)};
}

// Sums of these are exact in fp32 in any order, so every device rounds the same numbers.
Tensor eighths(Inputs& in, int64_t rows, int64_t columns) {
  return in.matrix(rows, columns).mul_(8).round_().div_(8);
}

Run twice(const GradientSum& sum, const std::function<void()>& add) {
  return [=] {
    add();
    add();
    return Results{{"sum", sum.values}, {"additions", sum.additions}};
  };
}

Case product(int64_t outputs, int64_t inputs, int64_t tokens) {
  return {fmt::format("add_product {}x{} of {} tokens", outputs, inputs, tokens), [=](Inputs& in) {
            const GradientSum sum = new_sum(in, {outputs, inputs});
            const Tensor left = eighths(in, tokens, outputs).t();
            const Tensor right = eighths(in, tokens, inputs);
            return twice(sum, [=] { ops::add_product(sum, left, right, 0x1p-6); });
          }};
}

Case rows(int64_t vocabulary, int64_t width, int64_t tokens) {
  return {fmt::format("add_to_rows {}x{} of {} tokens", vocabulary, width, tokens),
          [=](Inputs& in) {
            const GradientSum sum = new_sum(in, {vocabulary, width});
            const Tensor indices = in.integers(tokens, vocabulary);
            const Tensor added = eighths(in, tokens, width);
            return twice(sum, [=] { ops::add_to_rows(sum, indices, added, 0x1p-6); });
          }};
}

Case computed() {
  return {"add_computed", [](Inputs& in) {
            const GradientSum sum = new_sum(in, {3, 5, 24});
            sum.values.zero_();
            sum.additions.zero_();
            const Tensor added = in.accumulator({3, 5, 24});
            return twice(sum, [=] {
              ops::add_computed(sum, [&](const Tensor& terms) { terms.add_(added); });
            });
          }};
}

const Cases cases(
    {.awkward = {{{{"add_rounded", takes::kernel}},
                  {product(1, 8, 1), product(33, 1032, 31), product(16385, 16, 5), computed()}},
                 {{{"add_rounded", takes::kernel}, {"first_occurrences", takes::kernel}},
                  {rows(2, 8, 2), rows(7, 1032, 131), rows(1001, 24, 333)}}},
     .large = {product(14336, 4096, 8192), rows(128'256, 4096, 8192)}});

}  // namespace
}  // namespace ftune
