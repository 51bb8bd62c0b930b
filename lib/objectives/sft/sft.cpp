#include "objectives/sft/sft.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "engine/faults.hpp"
#include "model/blocks/balance_loss.hpp"
#include "objectives/examples.hpp"

namespace ftune {
namespace {

using Numbers = Examples::Numbers;

Tensor zero_loss(const Engine& engine) {
  return engine.model().embedding.value.new_zeros({}, at::kDouble);
}

// A sequence's balance counts as much as its targets do.
std::optional<BalanceLoss> balance_loss(const Examples& examples, const Numbers& numbers,
                                        const Batch& batch, const ModelDescription& model,
                                        const Step& step) {
  if (model.balance_weight == 0) return std::nullopt;
  std::vector<double> shares;
  for (const std::int64_t number : numbers)
    shares.push_back(static_cast<double>(examples.all()[number].target_count()) /
                     static_cast<double>(examples.targets()));
  return BalanceLoss(model, batch, shares, step.loss_scale);
}

ops::TokenGradients gradients_of(const Examples& examples, const Step& step) {
  const Tensor each = step.loss_scale * (-1 / static_cast<double>(examples.targets()));
  return [each](const Tensor& chunk, std::int64_t /*first*/) { return each.expand_as(chunk); };
}

}  // namespace

StepLoss Sft::accumulate(const Engine& engine, const Step& step) {
  const Examples examples(data_->train, schedule_->examples_of(step.number),
                          dropout_key_.with(step.number));
  const ops::TokenGradients gradients = gradients_of(examples, step);
  const std::vector<Numbers> parts = examples.micro_batches(engine);
  const Tensor total = zero_loss(engine);
  engine.accumulate_step(std::ssize(parts), [&](std::int64_t part) {
    const Batch batch = examples.training_batch(parts[part], engine);
    std::optional<BalanceLoss> balance =
        balance_loss(examples, parts[part], batch, engine.model().description, step);
    total.sub_(
        engine.accumulate(batch, gradients, {}, balance ? &*balance : nullptr).sum(at::kDouble));
    if (balance) total.add_(balance->loss(), examples.targets());
  });
  engine.world().all_reduce(total);
  return {total.div_(static_cast<double>(examples.targets())), examples.tokens(),
          examples.targets()};
}

std::vector<Fault> Sft::find_faults(const Engine& engine, const Step& step) {
  const Examples examples(data_->train, schedule_->examples_of(step.number),
                          dropout_key_.with(step.number));
  std::vector<Fault> faults;
  for (std::int64_t i = 0; i < std::ssize(examples.all()); ++i) {
    const Batch batch = examples.training_batch({i}, engine);
    if (const auto place = find_fault(engine, batch, gradients_of(examples, step)))
      faults.push_back({examples.all()[i].source, *place});
  }
  return faults;
}

std::vector<std::string> Sft::sources(std::int64_t step) const {
  std::vector<std::string> sources;
  for (const std::int64_t index : schedule_->examples_of(step))
    sources.push_back(data_->train[index].source);
  return sources;
}

bool Sft::holds_up(const Engine& engine, const Step& earlier) {
  return find_faults(engine, earlier).empty();
}

double Sft::validate(const Engine& engine, const Step& /*step*/) {
  const Dataset& dataset = data_->validation.value();
  constexpr std::int64_t kHeldAtOnce = 1024;
  const Tensor total = zero_loss(engine);
  engine.together([&] {
    for (std::int64_t first = 0; first < dataset.size(); first += kHeldAtOnce) {
      Numbers indices(std::min(kHeldAtOnce, dataset.size() - first));
      std::iota(indices.begin(), indices.end(), first);
      const Examples examples(dataset, indices);
      for (const Numbers& part : examples.micro_batches(engine))
        total.sub_(engine.score(examples.batch(part, engine)).sum(at::kDouble));
    }
  });
  engine.world().all_reduce(total);
  return total.item<double>() / static_cast<double>(dataset.target_count());
}

}  // namespace ftune
