#include <cmath>
#include <limits>

#include <fmt/ranges.h>

#include "ops/adamw.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Three updates, of which the second meets `poison` in a gradient and runs at `second_rate`.
Case adamw(int64_t rows, int64_t columns, double max_norm, double poison = 0,
           double second_rate = 0.1) {
  return {fmt::format("adamw {}x{} max_norm={} poison={} rate={}", rows, columns, max_norm, poison,
                      second_rate),
          [=](Inputs& in) -> Run {
            std::vector<ops::TrainedTensor> tensors;
            std::vector<Tensor> gradients;
            for (const Tensor& value :
                 {in.matrix(rows, columns), in.vector(columns), in.matrix(1, 1)}) {
              const auto fresh = [&] { return in.accumulator(value.sizes()); };
              tensors.push_back({value, fresh().copy_(value), fresh(), fresh(), fresh().square(),
                                 value.dim() == 2});
              gradients.push_back(fresh());
            }
            return [=, optimizer = ops::AdamW(tensors)] {
              Results results;
              const Tensor loss = gradients[0].new_ones({}, at::kDouble);
              for (int step = 0; step < 3; ++step) {
                for (std::size_t i = 0; i < tensors.size(); ++i)
                  tensors[i].gradient.add_(gradients[i]);
                if (step == 1) tensors[1].gradient.add_(poison);
                const ops::Verdict verdict = optimizer.update(
                    {step == 1 ? second_rate : 0.1, 0.9, 0.99, 1e-8, 0.5, max_norm}, loss);
                results.push_back({"applied", verdict.applied});
                if (step != 1) results.push_back({"norm", verdict.gradient_norm});
              }
              for (const ops::TrainedTensor& tensor : tensors) {
                results.insert(results.end(), {{"value", tensor.value},
                                               {"master", tensor.master},
                                               {"mean", tensor.mean},
                                               {"square", tensor.square},
                                               {"gradient", tensor.gradient}});
              }
              results.push_back({"updates", optimizer.updates()});
              return results;
            };
          }};
}

const Cases cases({.awkward =
                       {
                           adamw(1, 1, 1),
                           adamw(33, 577, 1e-3),
                           adamw(31, 8, kInfinity),
                           adamw(33, 577, 1, NAN),
                           adamw(33, 577, 1, kInfinity),
                           adamw(33, 577, kInfinity, 1e30),
                           adamw(33, 577, 1, 0, 1e39),
                       },
                   .large = {adamw(4096, 14336, 1)}});

}  // namespace
}  // namespace ftune
