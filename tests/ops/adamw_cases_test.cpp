#include <cmath>
#include <limits>

#include <fmt/ranges.h>

#include "optim/guarded_adamw.hpp"
#include "tensor/split_master.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {
namespace {

using std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Shape {
  int64_t rows;
  int64_t columns;
  bool eight_bit = false;
  bool compact = false;  // With split masters, and gradients and other moments in bf16.
};

void make_compact(optim::TrainedTensor& tensor) {
  tensor.value = tensor.value.to(at::kBFloat16);
  tensor.master = tensor.master.new_zeros(tensor.master.sizes(), at::kShort);
  tensor.gradient = tensor.gradient.to(at::kBFloat16);
  tensor.additions = tensor.master.new_ones({}, at::kLong);
  tensor.bf16_moments = true;
}

// Three updates, of which the second meets `poison` in a gradient and runs at `second_rate`.
Case adamw(Shape shape, double max_norm, double poison = 0, double second_rate = 0.1) {
  return {
      fmt::format("adamw {}x{} eight_bit={} compact={} max_norm={} poison={} rate={}", shape.rows,
                  shape.columns, shape.eight_bit, shape.compact, max_norm, poison, second_rate),
      [=](Inputs& in) -> Run {
        std::vector<optim::TrainedTensor> tensors;
        std::vector<Tensor> gradients;
        for (const Tensor& value :
             {in.matrix(shape.rows, shape.columns), in.vector(shape.columns), in.matrix(1, 1)}) {
          const auto fresh = [&] { return in.accumulator(value.sizes()); };
          tensors.push_back({std::to_string(tensors.size()), value, fresh().copy_(value),
                             fresh().zero_(), value.dim() == 2, shape.eight_bit});
          if (shape.compact) make_compact(tensors.back());
          gradients.push_back(fresh());
          gradients.push_back(fresh().pow(3) * 1e4);  // Over many decades.
        }
        return [=, optimizer = optim::GuardedAdamW(tensors)] {
          Results results;
          const Tensor loss = gradients[0].new_ones({}, at::kDouble);
          for (int step = 0; step < 3; ++step) {
            for (std::size_t i = 0; i < tensors.size(); ++i) {
              tensors[i].gradient.addcmul_(gradients[2 * i + (step == 0 ? 1 : 0)],
                                           optimizer.loss_scale());
            }
            if (step == 1) tensors[1].gradient.add_(optimizer.loss_scale() * poison);
            const optim::Verdict verdict = optimizer.update(
                {step == 1 ? second_rate : 0.1, 0.9, 0.99, 1e-8, 0.5}, max_norm, loss);
            results.push_back({"applied", verdict.applied});
            if (step != 1) results.push_back({"norm", verdict.gradient_norm});
          }
          for (const optim::TrainedTensor& tensor : tensors) {
            results.push_back({"gradient", tensor.gradient});
            if (shape.compact) {
              results.push_back({"master", join_master(tensor.value, tensor.master)});
              results.push_back({"additions", tensor.additions});
            } else {
              results.insert(results.end(), {{"value", tensor.value}, {"master", tensor.master}});
            }
          }
          for (const NamedTensor& part : optimizer.state()) {
            if (part.name.starts_with(optim::kRemainderPrefix)) continue;
            // Only fp16 has these.
            if (part.name != "loss_scale" && part.name != "good_steps") results.push_back(part);
          }
          return results;
        };
      }};
}

const Cases cases({.awkward =
                       {
                           {{{"guard", takes::kernel}, {"adamw", takes::kernel}},
                            {
                                adamw({1, 1}, 1),
                                adamw({33, 577}, 1e-3),
                                adamw({31, 8}, kInfinity),
                                adamw({33, 577}, 1, NAN),
                                adamw({33, 577}, 1, kInfinity),
                                adamw({33, 577}, kInfinity, 1e30),
                                adamw({33, 577}, 1, 0, 1e39),
                                adamw({33, 577, true}, 1e-3),
                                adamw({1, 4097, true}, kInfinity),
                                adamw({64, 64, true}, 1, NAN),
                                adamw({3, 4099, true}, kInfinity, 1e30),
                                adamw({33, 520}, 1e-3),
                                adamw({33, 520, true}, kInfinity),
                                adamw({33, 577, false, true}, kInfinity),
                                adamw({33, 520, false, true}, kInfinity),
                                adamw({33, 520, true, true}, kInfinity),
                                adamw({33, 520, false, true}, kInfinity, NAN),
                                adamw({33, 520, false, true}, kInfinity, 1e30),
                            }},
                       },
                   .large = {adamw({4096, 14336}, 1), adamw({4096, 14336, true}, 1),
                             adamw({4096, 14336, false, true}, 1),
                             adamw({4096, 14336, true, true}, 1)}});

}  // namespace
}  // namespace ftune
