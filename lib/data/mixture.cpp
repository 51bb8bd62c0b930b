#include "data/mixture.hpp"

#include <algorithm>
#include <cmath>

#include "recipe/objectives/declaration.hpp"

namespace ftune {
namespace {

// Where a random permutation of [0, count) takes `index`. This is the swap-or-not shuffle (Hoang,
// Morris and Rogaway, 2012), which needs no table: each round pairs the indices up and swaps each
// pair on the toss of a coin.
std::int64_t shuffled(RandomKey key, std::int64_t index, std::int64_t count) {
  constexpr int rounds = 96;
  for (int round = 0; round < rounds; ++round) {
    const RandomKey coins = key.with(round);
    const auto pivot = static_cast<std::int64_t>(coins.value() % count);
    const std::int64_t partner = (pivot + count - index) % count;
    if (coins.bits(std::max(index, partner)) % 2 == 1) index = partner;
  }
  return index;
}

}  // namespace

Mixture::Mixture(const Recipe& recipe, std::span<const std::int64_t> example_counts)
    : key_(recipe.seed), shuffle_(recipe.dataset.shuffle) {
  const std::vector<DatasetRecipe>& sources = recipe.dataset.sources;
  for (const std::int64_t examples : example_counts) {
    const std::int64_t rows = examples / objective_of(recipe).examples_per_row;
    const double weight = sources.empty() ? 1 : sources.at(shares_.size()).weight;
    const std::int64_t taken = std::llround(weight * static_cast<double>(rows));
    shares_.push_back({rows, rows > 0 ? std::max<std::int64_t>(taken, 1) : 0});
    size_ += shares_.back().taken;
  }
}

std::int64_t Mixture::row_at(std::int64_t epoch, std::int64_t place) const {
  if (shuffle_) place = shuffled(key_.with("shuffle").with(epoch), place, size_);
  std::int64_t first = 0;
  auto share = shares_.begin();
  for (; place >= share->taken; ++share) {
    place -= share->taken;
    first += share->rows;
  }
  const std::int64_t turn = (epoch * share->taken + place) % share->rows;
  if (!shuffle_ || share->taken % share->rows == 0) return first + turn;
  return first + shuffled(key_.with("turns").with(first), turn, share->rows);
}

}  // namespace ftune
