#include "objectives/token_loss.hpp"

#include <optional>

#include "engine/faults.hpp"
#include "model/blocks/balance_loss.hpp"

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

StepLoss accumulate_token_loss(const Examples& examples, const Engine& engine, const Step& step) {
  const ops::TokenGradients gradients = gradients_of(examples, step);
  const std::vector<Numbers> parts = examples.micro_batches(engine);
  const ModelDescription& model = engine.model().description;
  const Tensor total = zero_loss(engine);
  const Tensor mtp_sum = model.trains_mtp() ? zero_loss(engine) : Tensor();
  engine.accumulate_step(std::ssize(parts), [&](std::int64_t part) {
    const Batch batch = examples.training_batch(parts[part], engine);
    std::optional<BalanceLoss> balance = balance_loss(examples, parts[part], batch, model, step);
    total.sub_(engine.accumulate(batch, gradients, {}, balance ? &*balance : nullptr, mtp_sum)
                   .sum(at::kDouble));
    if (balance) total.add_(balance->loss(), examples.targets());
  });
  engine.world().all_reduce(total);
  StepLoss loss{total.div_(static_cast<double>(examples.targets())), examples.tokens(),
                examples.targets()};
  if (model.trains_mtp()) {
    const MtpDescription& mtp = model.mtp.value();
    engine.world().all_reduce(mtp_sum);
    const double mean =
        -mtp_sum.item<double>() / static_cast<double>(mtp.depth * examples.targets());
    loss.loss.add_(mtp.loss_weight * mean);
    loss.metrics.push_back({"mtp_loss", mean});
  }
  return loss;
}

std::vector<Fault> find_token_faults(const Examples& examples, const Engine& engine,
                                     const Step& step) {
  std::vector<Fault> faults;
  for (std::int64_t i = 0; i < std::ssize(examples.all()); ++i) {
    const Batch batch = examples.training_batch({i}, engine);
    if (const auto place = find_fault(engine, batch, gradients_of(examples, step)))
      faults.push_back({examples.all()[i].source, *place});
  }
  return faults;
}

double summed_token_loss(const Examples& examples, const Engine& engine) {
  const std::vector<Numbers> parts = examples.micro_batches(engine);
  const Tensor total = zero_loss(engine);
  engine.score_step(std::ssize(parts), [&](std::int64_t part) {
    total.sub_(engine.score(examples.batch(parts[part], engine)).sum(at::kDouble));
  });
  engine.world().all_reduce(total);
  return total.item<double>();
}

}  // namespace ftune
