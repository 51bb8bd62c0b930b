#include "data/split.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/random.hpp"

namespace ftune {
namespace {

// Examples that must stay on one side draw the same lot, and form a group.
using Lot = std::uint64_t;

RandomKey with_ids(RandomKey key, const Example& example) {
  for (const std::int32_t id : example.ids) key = key.with(id);
  for (const Picture& picture : example.pictures) key = key.with(picture.digest);
  return key;
}

// Sets of rows that have something in common. Each goes by its lowest key.
class Kinship {
 public:
  // Joins `row` with all others that have this trait.
  void add(RowKey row, RandomKey trait) {
    const RowKey own = lowest(row);
    const RowKey other = lowest(first_with_.try_emplace(trait.value(), row).first->second);
    if (own != other) lower_[std::max(own, other)] = std::min(own, other);
  }

  RowKey lowest(RowKey row) {
    RowKey found = row;
    while (lower_.contains(found)) found = lower_.at(found);
    while (row != found) row = std::exchange(lower_.at(row), found);
    return found;
  }

 private:
  std::unordered_map<std::uint64_t, RowKey> first_with_;
  std::unordered_map<RowKey, RowKey> lower_;
};

// Rows are akin if they give the same ids, as those do that differ only in an unused column, or if
// they are one place in a file, which several sources read. A row's examples follow each other.
std::vector<Lot> draw_lots(const Dataset& dataset, std::span<const RowKey> rows, RandomKey start) {
  const bool is_mixed = dataset.source_sizes().size() > 1;
  Kinship kinship;
  RandomKey ids;
  std::string source;
  const auto end_row = [&](std::int64_t end) {
    if (end == 0) return;
    kinship.add(rows[end - 1], std::exchange(ids, RandomKey()));
    if (is_mixed) kinship.add(rows[end - 1], start.with(source));
  };
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    const Example example = dataset[i];
    if (example.source != source) {
      end_row(i);
      source = example.source;
    }
    ids = with_ids(ids, example);
  }
  end_row(dataset.size());

  std::vector<Lot> lots;
  lots.reserve(rows.size());
  for (const RowKey row : rows) lots.push_back(start.with(kinship.lowest(row)).value());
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

Split split_by_lots(const Dataset& dataset, const std::vector<Lot>& lots, double fraction) {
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
  Hash hash;
  for (const Lot lot : chosen) hash.add(std::to_string(lot) + ' ');
  return {.kept = select_examples(dataset, std::not_fn(is_chosen)),
          .held_out = select_examples(dataset, is_chosen),
          .held_out_rows = hash.hex()};
}

RandomKey key_of_split(std::int64_t seed) { return RandomKey(seed).with("validation"); }

}  // namespace

Split hold_out(const Dataset& dataset, std::span<const RowKey> rows, double fraction,
               std::int64_t seed) {
  return split_by_lots(dataset, draw_lots(dataset, rows, key_of_split(seed)), fraction);
}

Split hold_out_by_tokens(const Dataset& dataset, double fraction, std::int64_t seed) {
  const RandomKey key = key_of_split(seed);
  std::vector<Lot> lots(dataset.size());
  for (std::int64_t i = 0; i < dataset.size(); ++i) lots[i] = with_ids(key, dataset[i]).value();
  Split split = split_by_lots(dataset, lots, fraction);
  split.held_out_rows = std::string(kSplitByTokens) + split.held_out.fingerprint();
  return split;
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
