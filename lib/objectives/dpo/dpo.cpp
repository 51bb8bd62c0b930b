#include "objectives/dpo/dpo.hpp"

#include <algorithm>
#include <numeric>

#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/zeros.h>

#include "tensor/device.hpp"

namespace ftune {
namespace {

using Numbers = Examples::Numbers;

// Over each example's targets: fp64 [examples], on the host of every rank.
Tensor summed_log_probabilities(const Examples& examples, const Engine& engine) {
  const Tensor sums = at::zeros({std::ssize(examples.all())}, at::kDouble);
  engine.together([&] {
    for (const Numbers& part : examples.micro_batches(engine)) {
      const Tensor scores = engine.score(examples.batch(part, engine)).cpu();
      Tile own;
      for (const std::int64_t number : part) {
        own = {own.first + own.rows, examples.all()[number].target_count()};
        sums[number].copy_(own.of(scores).sum(at::kDouble));
      }
    }
  });
  const Tensor all = sums.to(engine.model().device());
  engine.world().all_reduce(all);
  return all.cpu();
}

// `by_rejected` has, for each pair, the loss's derivative by its rejected reply's log-probability.
// That by the chosen reply's is the opposite.
ops::TokenGradients gradients_of(const Examples& pairs, const Numbers& part,
                                 const Tensor& by_rejected, const Tensor& loss_scale) {
  std::vector<float> by_target;
  for (const std::int64_t number : part) {
    const auto gradient = by_rejected[number / 2].item<float>();
    by_target.insert(by_target.end(), pairs.all()[number].target_count(),
                     number % 2 == 0 ? -gradient : gradient);
  }
  const Tensor all = upload(by_target, loss_scale.device()) * loss_scale;
  return [all](const Tensor& chunk, std::int64_t first) {
    return all.narrow(0, first, chunk.size(0));
  };
}

}  // namespace

Dpo::Dpo(const Setup& setup, const Engine& engine, const std::optional<Path>& saved)
    : setup_(&setup),
      beta_(setup.recipe.dpo.value().beta),
      reference_(engine.model(), saved),
      replies_(setup.data, setup.schedule, setup.recipe.seed) {}

Tensor Dpo::margins(const Examples& pairs, const Engine& engine) const {
  const Tensor ratios = summed_log_probabilities(pairs, engine).view({-1, 2});
  reference_.stand_in([&] { ratios.sub_(summed_log_probabilities(pairs, engine).view({-1, 2})); });
  return beta_ * (ratios.select(1, 0) - ratios.select(1, 1));
}

StepLoss Dpo::accumulate(const Engine& engine, const Step& step) {
  const Examples pairs(setup_->data.train, setup_->schedule.examples_of(step.number));
  const Tensor margin = margins(pairs, engine);
  const Tensor by_rejected = (-margin).sigmoid() * (beta_ / static_cast<double>(margin.numel()));

  const std::vector<Numbers> parts = pairs.micro_batches(engine);
  engine.accumulate_step(std::ssize(parts), [&](std::int64_t i) {
    engine.accumulate(pairs.training_batch(parts[i], engine),
                      gradients_of(pairs, parts[i], by_rejected, step.loss_scale));
  });
  return {.loss = (-at::log_sigmoid(margin)).mean().to(engine.model().device()),
          .tokens = pairs.tokens(),
          .target_tokens = pairs.targets(),
          .metrics = {{"reward_accuracy", (margin > 0).to(at::kDouble).mean().item<double>()},
                      {"reward_margin", margin.mean().item<double>()}}};
}

std::vector<Fault> Dpo::find_faults(const Engine& engine, const Step& step) {
  std::vector<Fault> faults = replies_.find_faults(engine, step);
  faults.erase(std::ranges::unique(faults, {}, &Fault::source).begin(), faults.end());
  return faults;
}

std::vector<std::string> Dpo::sources(std::int64_t step) const {
  std::vector<std::string> sources = replies_.sources(step);
  sources.erase(std::ranges::unique(sources).begin(), sources.end());
  return sources;
}

double Dpo::validate(const Engine& engine, const Step& /*step*/) {
  constexpr std::int64_t kHeldAtOnce = 1024;  // Even, so no pair is parted.
  const Dataset& dataset = setup_->data.validation.value();
  double total = 0;
  for (std::int64_t first = 0; first < dataset.size(); first += kHeldAtOnce) {
    Numbers indices(std::min(kHeldAtOnce, dataset.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    total -= at::log_sigmoid(margins(Examples(dataset, indices), engine)).sum().item<double>();
  }
  return 2 * total / static_cast<double>(dataset.size());
}

}  // namespace ftune
