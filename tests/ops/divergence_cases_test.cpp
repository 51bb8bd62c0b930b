#include <cmath>

#include <fmt/format.h>

#include "ops/divergence.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

struct HeadShape {
  int64_t width;
  int64_t vocabulary;
  double scale = 1;
  double cap = 0;
};

Case divergence(double beta, int64_t targets, int64_t chunk, HeadShape student, HeadShape teacher) {
  return {fmt::format("divergence beta={} {} targets chunk={} {}x{} cap={} from {}x{} cap={}", beta,
                      targets, chunk, student.width, student.vocabulary, student.cap, teacher.width,
                      teacher.vocabulary, teacher.cap),
          [=](Inputs& in) -> Run {
            const auto head = [&](const HeadShape& shape) {
              return ops::OutputLayer{
                  .weight = in.matrix(shape.vocabulary, shape.width, 3 / std::sqrt(shape.width)),
                  .scale = shape.scale,
                  .cap = shape.cap};
            };
            ops::OutputLayer layer = head(student);
            layer.weight_gradient = in.accumulator({student.vocabulary, student.width});
            const ops::Teaching teaching{in.matrix(targets, teacher.width), head(teacher), beta};
            // Large enough to show beside what the weight's gradient starts from.
            return [=, hidden = in.matrix(targets, student.width),
                    dx = in.output(targets, student.width),
                    gradients = in.accumulator({targets}) * 2000] {
              const Tensor scores = ops::score_against(
                  dx.copy_(hidden), layer, teaching, chunk, [&](const Tensor& some, int64_t first) {
                    return gradients.narrow(0, first, some.size(0));
                  });
              return Results{{"scores", scores}, {"dx", dx}, {"dw", layer.weight_gradient}};
            };
          }};
}

std::vector<Case> awkward_divergences() {
  std::vector<Case> cases;
  for (const double beta : {0.0, 0.3, 1.0}) {
    cases.push_back(divergence(beta, 1, 4, {8, 5}, {16, 5}));
    cases.push_back(divergence(beta, 31, 16, {32, 49'155}, {64, 49'216}));
    cases.push_back(divergence(beta, 33, 64, {64, 4160, 0.5}, {32, 4096, 2, 3}));
    cases.push_back(divergence(beta, 33, 8, {32, 8199, 2, 3}, {32, 8199}));
  }
  return cases;
}

const Cases cases({.awkward = {{{{"divergence", takes::kernel}}, awkward_divergences()}},
                   .large = {divergence(0, 8192, 2048, {1024, 151'936}, {2560, 151'936}),
                             divergence(0.5, 8192, 2048, {1024, 151'936}, {2560, 151'936})}});

}  // namespace
}  // namespace ftune
