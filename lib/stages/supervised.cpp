#include "stages/supervised.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "engine/guard.hpp"
#include "model/balance.hpp"
#include "plan/deal.hpp"

namespace ftune {
namespace {

using Numbers = std::vector<std::int64_t>;

template <typename Item>
std::vector<Item> picked(const std::vector<Item>& items, const Numbers& numbers) {
  std::vector<Item> some;
  some.reserve(numbers.size());
  for (const std::int64_t number : numbers) some.push_back(items[number]);
  return some;
}

Tensor zero_loss(const Engine& engine) {
  return engine.model().embedding.value.new_zeros({}, at::kDouble);
}

class Examples {
 public:
  Examples(const Dataset& dataset, std::span<const std::int64_t> indices,
           RandomKey key = RandomKey())
      : key_(key) {
    for (const std::int64_t index : indices) {
      const Example& example = examples_.emplace_back(dataset[index]);
      lengths_.push_back(std::ssize(example.ids));
      targets_ += example.target_count();
    }
  }

  const std::vector<Example>& all() const { return examples_; }
  std::int64_t tokens() const { return std::reduce(lengths_.begin(), lengths_.end()); }
  std::int64_t targets() const { return targets_; }

  // This rank's, as numbers of examples.
  std::vector<Numbers> micro_batches(const Engine& engine) const {
    std::vector<double> costs;
    costs.reserve(lengths_.size());
    for (const std::int64_t length : lengths_)
      costs.push_back(cost_of(length, 0, engine.model().description.width));
    const Numbers own = deal(costs, engine.team().seat());
    std::vector<Numbers> parts;
    for (const auto [first, count] : cut(picked(lengths_, own), engine.cuts()))
      parts.emplace_back(own.begin() + first, own.begin() + first + count);
    return parts;
  }

  Batch batch(const Numbers& numbers, const Engine& engine) const {
    return pack(picked(examples_, numbers), engine.model().device(), key_, numbers);
  }

  // A router's balance would count filler.
  Batch training_batch(const Numbers& numbers, const Engine& engine) const {
    const Model& model = engine.model();
    std::vector<Example> some = picked(examples_, numbers);
    if (model.device().is_cuda() && model.description.balance_weight == 0)
      fill_up(some, engine.cuts());
    return pack(some, model.device(), key_, numbers);
  }

  // A sequence's balance counts as much as its targets do.
  std::optional<Balance> balance(const Numbers& numbers, const Batch& batch, const Engine& engine,
                                 const Step& step) const {
    const ModelDescription& model = engine.model().description;
    if (model.balance_weight == 0) return std::nullopt;
    std::vector<double> shares;
    for (const std::int64_t number : numbers)
      shares.push_back(static_cast<double>(examples_[number].target_count()) /
                       static_cast<double>(targets_));
    return Balance(model, batch, shares, step.loss_scale);
  }

  ops::Slopes slopes(const Step& step) const {
    const Tensor slope = step.loss_scale * (-1 / static_cast<double>(targets_));
    return [slope](const Tensor& chunk, std::int64_t /*first*/) { return slope.expand_as(chunk); };
  }

 private:
  RandomKey key_;
  std::vector<Example> examples_;
  std::vector<std::int64_t> lengths_;
  std::int64_t targets_ = 0;
};

}  // namespace

StepLoss Supervised::accumulate(const Engine& engine, const Step& step) {
  const Examples examples(data_->train, schedule_->examples_of(step.number),
                          dropout_key_.with(step.number));
  const ops::Slopes slopes = examples.slopes(step);
  const std::vector<Numbers> parts = examples.micro_batches(engine);
  const Tensor total = zero_loss(engine);
  engine.accumulate_step(std::ssize(parts), [&](std::int64_t part) {
    const Batch batch = examples.training_batch(parts[part], engine);
    std::optional<Balance> balance = examples.balance(parts[part], batch, engine, step);
    total.sub_(
        engine.accumulate(batch, slopes, {}, balance ? &*balance : nullptr).sum(at::kDouble));
    if (balance) total.add_(balance->loss(), examples.targets());
  });
  engine.team().sum(total);
  return {total.div_(static_cast<double>(examples.targets())), examples.tokens(),
          examples.targets()};
}

std::vector<Fault> Supervised::find_faults(const Engine& engine, const Step& step) {
  const Examples examples(data_->train, schedule_->examples_of(step.number),
                          dropout_key_.with(step.number));
  std::vector<Fault> faults;
  for (std::int64_t i = 0; i < std::ssize(examples.all()); ++i) {
    const Batch batch = examples.training_batch({i}, engine);
    if (const auto place = find_fault(engine, batch, examples.slopes(step)))
      faults.push_back({examples.all()[i].source, *place});
  }
  return faults;
}

std::vector<std::string> Supervised::sources(std::int64_t step) const {
  std::vector<std::string> sources;
  for (const std::int64_t index : schedule_->examples_of(step))
    sources.push_back(data_->train[index].source);
  return sources;
}

bool Supervised::holds_up(const Engine& engine, const Step& earlier) {
  return find_faults(engine, earlier).empty();
}

Validation Supervised::validate(const Engine& engine, const Step& /*step*/) {
  if (!data_->validation) return {};
  const Dataset& dataset = *data_->validation;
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
  engine.team().sum(total);
  return {.loss = total.item<double>() / static_cast<double>(dataset.target_count())};
}

}  // namespace ftune
