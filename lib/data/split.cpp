#include "data/split.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <vector>

#include "support/error.hpp"
#include "support/random.hpp"

namespace ftune {
namespace {

// Examples draw lots by their ids, so duplicates draw the same one and form a group.
using Lot = std::uint64_t;
using GroupSizes = std::map<Lot, std::int64_t>;

Lot draw_lot(RandomKey key, const Example& example) {
  for (const std::int32_t id : example.ids) key = key.with(id);
  return key.value();
}

// The lowest lots whose groups fit in `room`; if none fits, the smallest group's.
std::set<Lot> choose(const GroupSizes& groups, std::int64_t room) {
  std::set<Lot> chosen;
  for (const auto& [lot, size] : groups) {
    if (size > room) continue;
    chosen.insert(lot);
    room -= size;
  }
  if (chosen.empty()) {
    chosen.insert(std::ranges::min_element(groups, {}, &GroupSizes::value_type::second)->first);
  }
  return chosen;
}

}  // namespace

Split hold_out(const Dataset& dataset, double fraction, std::int64_t seed) {
  const RandomKey key = RandomKey(seed).with("validation");
  std::vector<Lot> lots(dataset.size());
  GroupSizes groups;
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    lots[i] = draw_lot(key, dataset[i]);
    ++groups[lots[i]];
  }
  if (groups.size() < 2) {
    throw InputError(
        "validation_dataset.fraction: the data set has only one distinct example, so none can be "
        "held out. Add rows, or remove validation_dataset");
  }

  const std::int64_t wanted = std::llround(fraction * static_cast<double>(dataset.size()));
  const std::set<Lot> chosen = choose(groups, std::min(wanted, dataset.size() - 1));
  Split split;
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    (chosen.contains(lots[i]) ? split.held_out : split.kept).add(dataset[i]);
  }
  return split;
}

}  // namespace ftune
