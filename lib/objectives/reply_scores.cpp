#include "objectives/reply_scores.hpp"

#include <algorithm>

#include "tensor/device.hpp"

namespace ftune {

ops::TokenGradients token_gradients(const std::vector<float>& by_target, const Tensor& loss_scale) {
  const Tensor all = upload(by_target, loss_scale.device()) * loss_scale;
  return [all](const Tensor& chunk, std::int64_t first) {
    return all.narrow(0, first, chunk.size(0));
  };
}

void add_up_ranks(std::span<double> numbers, const Engine& engine) {
  if (engine.world().size() == 1) return;
  const Tensor sums = upload(std::as_bytes(numbers), at::kDouble, engine.model().device());
  engine.world().all_reduce(sums);
  const Tensor on_host = sums.cpu();
  std::copy_n(on_host.const_data_ptr<double>(), numbers.size(), numbers.begin());
}

std::vector<NamedValue> RewardMetrics::of_step() const {
  return {{"reward_accuracy", accuracy},
          {"reward_margin", chosen - rejected},
          {"reward_chosen", chosen},
          {"reward_rejected", rejected}};
}

std::vector<NamedValue> RewardMetrics::of_validation() const {
  return {{"val_reward_accuracy", accuracy}, {"val_reward_margin", chosen - rejected}};
}

}  // namespace ftune
