#include "data/split.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "support/error.hpp"
#include "support/random.hpp"

namespace ftune {
namespace {

// Rows draw lots by their ids, so duplicates draw the same one and form a group.
using Lot = std::uint64_t;

// Each example's lot is its row's. The examples of a row follow each other, and share its source.
// A row that several of the data set's sources read, each in its own way, keeps its first lot.
std::vector<Lot> draw_lots(const Dataset& dataset, RandomKey start) {
  const bool is_mixed = dataset.source_sizes().size() > 1;
  std::unordered_map<std::uint64_t, Lot> drawn;
  std::vector<Lot> lots;
  RandomKey key = start;
  std::string source;
  const auto end_row = [&](std::int64_t end) {
    lots.resize(end, is_mixed
                         ? drawn.try_emplace(start.with(source).value(), key.value()).first->second
                         : key.value());
  };
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    const Example example = dataset[i];
    if (example.source != source) {
      end_row(i);
      key = start;
      source = example.source;
    }
    for (const std::int32_t id : example.ids) key = key.with(id);
  }
  end_row(dataset.size());
  return lots;
}

// The lowest lots whose groups fit in `room`, in order; if none fits, the smallest group's.
std::vector<Lot> choose(std::vector<Lot> lots, std::int64_t room) {
  std::ranges::sort(lots);
  std::vector<Lot> chosen;
  std::pair smallest{std::ssize(lots), lots.front()};
  for (auto group = lots.begin(); group != lots.end();) {
    const Lot lot = *group;
    const auto size =
        std::find_if(group, lots.end(), [=](Lot other) { return other != lot; }) - group;
    group += size;
    smallest = std::min(smallest, {size, lot});
    if (size > room) continue;
    chosen.push_back(lot);
    room -= size;
  }
  if (chosen.empty()) chosen.push_back(smallest.second);
  return chosen;
}

}  // namespace

Split hold_out(const Dataset& dataset, double fraction, std::int64_t seed) {
  const std::vector<Lot> lots = draw_lots(dataset, RandomKey(seed).with("validation"));
  if (std::ranges::adjacent_find(lots, std::not_equal_to()) == lots.end()) {
    throw InputError(
        "validation_dataset.fraction: the data set has only one distinct row, so none can be "
        "held out. Add rows, or remove validation_dataset");
  }

  const std::int64_t wanted = std::llround(fraction * static_cast<double>(dataset.size()));
  const std::vector<Lot> chosen = choose(lots, std::min(wanted, dataset.size() - 1));
  const auto is_chosen = [&](std::int64_t i) {
    return std::ranges::binary_search(chosen, lots[i]);
  };
  return {.kept = select_examples(dataset, std::not_fn(is_chosen)),
          .held_out = select_examples(dataset, is_chosen)};
}

Dataset select_examples(const Dataset& dataset, const std::function<bool(std::int64_t)>& wanted) {
  DatasetWriter writer;
  std::vector<std::int64_t> sizes = dataset.source_sizes();
  for (std::int64_t i = 0; std::int64_t& size : sizes) {
    for (const std::int64_t end = i + std::exchange(size, 0); i < end; ++i) {
      if (!wanted(i)) continue;
      writer.add(dataset[i], dataset.row(i));
      ++size;
    }
  }
  Dataset selected = std::move(writer).finish();
  selected.set_source_sizes(std::move(sizes));
  return selected;
}

}  // namespace ftune
