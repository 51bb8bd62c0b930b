#include "stages/supervised.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "engine/layer_loop.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

class Examples {
 public:
  Examples(const Dataset& dataset, std::span<const std::int64_t> indices) {
    for (const std::int64_t index : indices) {
      const Example& example = examples_.emplace_back(dataset[index]);
      lengths_.push_back(std::ssize(example.ids));
      targets_ += example.target_count();
    }
  }

  std::int64_t tokens() const { return std::reduce(lengths_.begin(), lengths_.end()); }
  std::int64_t targets() const { return targets_; }

  // The negated sum of the log-probabilities that `run` gives for each micro-batch.
  template <typename Run>
  Tensor total_loss(const Model& model, const Plan& plan, RandomKey key, Run run) const {
    Tensor total = model.embedding.value.new_zeros({}, at::kDouble);
    for (const auto [first, count] : cut(lengths_, plan)) {
      const Batch batch =
          pack(std::span(examples_).subspan(first, count), model.device(), key, first);
      total.sub_(run(batch).sum(at::kDouble));
    }
    return total;
  }

 private:
  std::vector<Example> examples_;
  std::vector<std::int64_t> lengths_;
  std::int64_t targets_ = 0;
};

}  // namespace

StepLoss Supervised::accumulate(const Model& model, std::int64_t step) const {
  const Examples examples(data_->train, schedule_->examples_of(step));
  const auto targets = static_cast<double>(examples.targets());
  const ops::Slopes slopes = [&](const Tensor& log_probabilities, std::int64_t /*first*/) {
    return log_probabilities.new_full(log_probabilities.sizes(), -1 / targets);
  };
  const Tensor total =
      examples.total_loss(model, plan_, dropout_key_.with(step), [&](const Batch& batch) {
        return ftune::accumulate(model, batch, plan_.loss_chunk, slopes);
      });
  return {total.div_(targets), examples.tokens(), examples.targets()};
}

std::optional<double> Supervised::validate(const Model& model) const {
  if (!data_->validation) return std::nullopt;
  return mean_loss(model, *data_->validation, plan_);
}

double mean_loss(const Model& model, const Dataset& dataset, const Plan& plan) {
  std::vector<std::int64_t> indices(dataset.size());
  std::iota(indices.begin(), indices.end(), 0);
  const Examples examples(dataset, indices);
  const Tensor total = examples.total_loss(model, plan, RandomKey(), [&](const Batch& batch) {
    return score(model, batch, plan.loss_chunk);
  });
  return total.item<double>() / static_cast<double>(examples.targets());
}

Plan plan_for(const Model& outline, at::Device device, const Recipe& recipe, const Datasets& data) {
  Footprint footprint = outline.footprint();
  if (!outline.tuning.training) footprint.saved_per_token = 0;
  return make_plan({.footprint = footprint,
                    .on_gpu = device.is_cuda(),
                    .memory = total_memory(device),
                    .longest_example = std::max(data.train.longest(),
                                                data.validation ? data.validation->longest() : 0),
                    .most_examples = recipe.step_scheduler.local_batch_size});
}

}  // namespace ftune
