#include "data/summary.hpp"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "data/tally.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// Among a hundred million examples, two that differ share one with a chance of 1 in 3,000.
std::size_t hash_ids(const Example& example) {
  std::string bytes(reinterpret_cast<const char*>(example.ids.data()),
                    example.ids.size() * sizeof(std::int32_t));
  for (const Picture& picture : example.pictures) bytes += picture.digest;
  return std::hash<std::string>()(bytes);
}

// The length that `percent` of the examples stay within.
std::int64_t percentile(const std::vector<std::int64_t>& count_by_length, std::int64_t examples,
                        std::int64_t percent) {
  std::int64_t length = 0;
  for (std::int64_t within = count_by_length[0]; 100 * within < percent * examples;) {
    within += count_by_length[++length];
  }
  return length;
}

}  // namespace

void summarize(std::string_view section, const Dataset& dataset, std::string_view origin,
               Notes& notes) {
  std::vector<std::int64_t> count_by_length(dataset.longest() + 1);
  std::vector<std::pair<std::size_t, std::int64_t>> hashes(dataset.size());
  std::int64_t fewest = dataset.longest();  // Tokens of one picture.
  std::int64_t most = 0;
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    const Example example = dataset[i];
    ++count_by_length[example.ids.size()];
    for (const Picture& picture : example.pictures) {
      fewest = std::min(fewest, picture.token_count());
      most = std::max(most, picture.token_count());
    }
    hashes[i] = {hash_ids(example), i};
  }
  const auto length = [&](std::int64_t percent) {
    return human_count(percentile(count_by_length, dataset.size(), percent));
  };
  // Only prompts have no targets.
  const std::string noun = dataset.target_count() > 0 ? "example" : "prompt";
  const double share =
      static_cast<double>(dataset.target_count()) / static_cast<double>(dataset.token_count());
  notes.info("{}: {} from {}; {} tokens{}; lengths: median {}, 90% {}, 99% {}, longest {}", section,
             count_of(dataset.size(), noun), origin, human_count(dataset.token_count()),
             share > 0 ? fmt::format(", {:.0f}% targets", 100 * share) : "", length(50), length(90),
             length(99), human_count(dataset.longest()));
  if (dataset.picture_count() > 0) {
    notes.info("{}: {}, with {}{} each", section, count_of(dataset.picture_count(), "picture"),
               fewest < most ? human_count(fewest) + " to " : "", count_of(most, "token"));
  }

  std::ranges::sort(hashes);
  std::int64_t repeats = 0;
  std::pair<std::int64_t, std::int64_t> first{dataset.size(), 0};  // A repeat, and its original.
  for (std::size_t i = 1; i < hashes.size(); ++i) {
    if (hashes[i].first != hashes[i - 1].first) continue;
    ++repeats;
    first = std::min(first, {hashes[i].second, hashes[i - 1].second});
  }
  if (repeats == 0) return;
  notes.info("{}: {} of earlier {}s, all kept ({} repeats {})", section,
             count_of(repeats, "duplicate"), noun, dataset[first.first].source,
             dataset[first.second].source);
}

void check_overlap(const Dataset& train, const Dataset& validation, Notes& notes) {
  std::vector<std::size_t> trained(train.size());
  for (std::int64_t i = 0; i < train.size(); ++i) trained[i] = hash_ids(train[i]);
  std::ranges::sort(trained);
  Tally shared;
  for (std::int64_t i = 0; i < validation.size(); ++i) {
    const Example example = validation[i];
    if (std::ranges::binary_search(trained, hash_ids(example))) shared.add(example.source);
  }
  if (shared.empty()) return;
  notes.warn("validation_dataset: {}, so its {} will look better than it is",
             shared.summary("also in the training set"),
             train.target_count() > 0 ? "loss" : "reward");
}

}  // namespace ftune
