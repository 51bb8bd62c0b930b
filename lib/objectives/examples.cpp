#include "objectives/examples.hpp"

#include <numeric>

#include "plan/balance.hpp"

namespace ftune {
namespace {

template <typename Item>
std::vector<Item> picked(const std::vector<Item>& items, const Examples::Numbers& numbers) {
  std::vector<Item> some;
  some.reserve(numbers.size());
  for (const std::int64_t number : numbers) some.push_back(items[number]);
  return some;
}

}  // namespace

Examples::Examples(const Dataset& dataset, std::span<const std::int64_t> indices, RandomKey key)
    : key_(key) {
  for (const std::int64_t index : indices) {
    const Example& example = examples_.emplace_back(dataset[index]);
    lengths_.push_back(std::ssize(example.ids));
    targets_ += example.target_count();
  }
}

std::int64_t Examples::tokens() const { return std::reduce(lengths_.begin(), lengths_.end()); }

std::vector<Examples::Numbers> Examples::micro_batches(const Engine& engine) const {
  std::vector<double> costs;
  costs.reserve(lengths_.size());
  for (const std::int64_t length : lengths_)
    costs.push_back(cost_of(length, 0, engine.model().description.width));
  const Numbers own = balance_over_ranks(costs, engine.world().rank_info());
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
  if (model.device().is_cuda() && model.description.balance_weight == 0)
    fill_up(some, engine.chunking());
  return pack(some, model.device(), key_, numbers);
}

}  // namespace ftune
