#include "stages/supervised.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "engine/guard.hpp"

namespace ftune {
namespace {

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

  Batch batch(MicroBatch part, const Engine& engine) const {
    return pack(std::span(examples_).subspan(part.first, part.count), engine.model().device(), key_,
                part.first);
  }

  ops::Slopes slopes(const Step& step) const {
    const Tensor slope = step.loss_scale * (-1 / static_cast<double>(targets_));
    return [slope](const Tensor& chunk, std::int64_t /*first*/) { return slope.expand_as(chunk); };
  }

  // The negated sum of the log-probabilities that `run` gives for each micro-batch.
  template <typename Run>
  Tensor total_loss(const Engine& engine, Run run) const {
    Tensor total = engine.model().embedding.value.new_zeros({}, at::kDouble);
    for (const MicroBatch part : cut(lengths_, engine.cuts()))
      total.sub_(run(batch(part, engine)).sum(at::kDouble));
    return total;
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
  const Tensor total = examples.total_loss(
      engine, [&](const Batch& batch) { return engine.accumulate(batch, slopes); });
  return {total.div_(static_cast<double>(examples.targets())), examples.tokens(),
          examples.targets()};
}

std::vector<Fault> Supervised::find_faults(const Engine& engine, const Step& step) {
  const Examples examples(data_->train, schedule_->examples_of(step.number),
                          dropout_key_.with(step.number));
  std::vector<Fault> faults;
  for (std::int64_t i = 0; i < std::ssize(examples.all()); ++i) {
    if (const auto place =
            find_fault(engine, examples.batch({i, 1}, engine), examples.slopes(step))) {
      faults.push_back({examples.all()[i].source, *place});
    }
  }
  return faults;
}

std::vector<std::string> Supervised::sources(std::int64_t step) const {
  std::vector<std::string> sources;
  for (const std::int64_t index : schedule_->examples_of(step))
    sources.push_back(data_->train[index].source);
  return sources;
}

Validation Supervised::validate(const Engine& engine, const Step& /*step*/) {
  if (!data_->validation) return {};
  const Dataset& dataset = *data_->validation;
  constexpr std::int64_t kHeldAtOnce = 1024;
  double total = 0;
  for (std::int64_t first = 0; first < dataset.size(); first += kHeldAtOnce) {
    std::vector<std::int64_t> indices(std::min(kHeldAtOnce, dataset.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    total += Examples(dataset, indices)
                 .total_loss(engine, [&](const Batch& batch) { return engine.score(batch); })
                 .item<double>();
  }
  return {.loss = total / static_cast<double>(dataset.target_count())};
}

}  // namespace ftune
