#include "objectives/examples.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

#include "model/token_work.hpp"
#include "model/vision/tower.hpp"
#include "plan/balance.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

template <typename Item>
std::vector<Item> picked(const std::vector<Item>& items, const Examples::Numbers& numbers) {
  std::vector<Item> some;
  some.reserve(numbers.size());
  for (const std::int64_t number : numbers) some.push_back(items[number]);
  return some;
}

std::vector<Example> read(const Dataset& dataset, std::span<const std::int64_t> indices) {
  std::vector<Example> examples;
  examples.reserve(indices.size());
  for (const std::int64_t index : indices) examples.push_back(dataset[index]);
  return examples;
}

// `lengths` are without any filler. In transformers the noise is added to the output of the
// embedding's module, which includes the scale only where that is rounded.
std::vector<float> noise_bounds(double alpha, const std::vector<std::int64_t>& lengths,
                                const Batch& batch, const ModelDescription& model) {
  const double scale = model.rounds_embedding_scale ? 1 : model.embedding_scale;
  std::vector<float> bounds;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    bounds.resize(batch.rows.starts[i + 1],
                  static_cast<float>(scale * alpha / std::sqrt(lengths[i] * model.width)));
  }
  return bounds;
}

}  // namespace

Examples::Examples(const Dataset& dataset, std::span<const std::int64_t> indices, RandomKey key)
    : Examples(read(dataset, indices), key) {}

Examples::Examples(std::vector<Example> examples, RandomKey key)
    : key_(key), examples_(std::move(examples)) {
  for (const Example& example : examples_) {
    lengths_.push_back(std::ssize(example.ids));
    targets_ += example.target_count();
  }
}

std::int64_t Examples::tokens() const { return std::reduce(lengths_.begin(), lengths_.end()); }

Examples::Numbers Examples::own_share(const Engine& engine) const {
  std::vector<double> costs;
  costs.reserve(lengths_.size());
  for (const Example& example : examples_) {
    costs.push_back(cost_of(std::ssize(example.ids), 0, engine.model().description.width) +
                    cost_of_pictures(engine.model(), example.pictures));
  }
  return balance_over_ranks(costs, engine.world().rank_info());
}

void Examples::prefetch(const Engine& engine, Needed when) const {
  if (!engine.model().tower) return;
  std::vector<Picture> pictures;
  for (const std::int64_t number : own_share(engine))
    std::ranges::copy(examples_[number].pictures, std::back_inserter(pictures));
  engine.model().tower->prefetch(std::move(pictures), when);
}

std::vector<Examples::Numbers> Examples::micro_batches(const Engine& engine) const {
  prefetch(engine, Needed::now);
  const Numbers own = own_share(engine);
  std::vector<Numbers> parts;
  for (const auto [first, count] : cut(picked(lengths_, own), engine.chunking()))
    parts.emplace_back(own.begin() + first, own.begin() + first + count);
  return parts;
}

Batch Examples::batch(const Numbers& numbers, const Engine& engine) const {
  return pack(picked(examples_, numbers), engine.model().device(), key_, numbers);
}

// A router's balance loss would count the filler.
Batch Examples::training_batch(const Numbers& numbers, const Engine& engine) const {
  const Model& model = engine.model();
  std::vector<Example> some = picked(examples_, numbers);
  if (model.device().is_cuda() && model.description.balance_weight == 0 && !model.tower)
    fill_up(some, engine.chunking());
  Batch batch = pack(some, model.device(), key_, numbers);
  if (noise_alpha_ > 0) {
    batch.noise_bounds =
        upload(noise_bounds(noise_alpha_, picked(lengths_, numbers), batch, model.description),
               model.device());
  }
  return batch;
}

std::vector<std::string> sources_of(const Dataset& dataset, std::span<const std::int64_t> indices) {
  std::vector<std::string> sources;
  for (const std::int64_t index : indices) sources.push_back(dataset[index].source);
  sources.erase(std::ranges::unique(sources).begin(), sources.end());
  return sources;
}

std::vector<Examples::Numbers> runs_of(const Dataset& dataset) {
  constexpr std::int64_t kHeldAtOnce = 1024;
  std::vector<Examples::Numbers> runs;
  for (std::int64_t first = 0; first < dataset.size(); first += kHeldAtOnce) {
    Examples::Numbers& run = runs.emplace_back(std::min(kHeldAtOnce, dataset.size() - first));
    std::iota(run.begin(), run.end(), first);
  }
  return runs;
}

}  // namespace ftune
