#include "data/joining.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "data/mixture.hpp"
#include "recipe/sources.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

template <typename Value>
void add_once(std::vector<Value>& values, const Value& value) {
  if (std::ranges::count(values, value) == 0) values.push_back(value);
}

}  // namespace

PreparedSet join_sources(std::span<const PreparedSet> sets, std::string_view section) {
  if (sets.size() == 1) return sets.front();
  PreparedSet all;
  DatasetWriter writer;
  std::vector<std::int64_t> sizes;
  std::vector<std::string> origins;
  std::optional<Wording> wording;
  for (const PreparedSet& set : sets) {
    if (set.chat_template && all.chat_template && set.chat_template != all.chat_template) {
      throw InputError(
          "{0}.sources[{1}] has another chat template than a source before it, but the trained "
          "model can have only one. Set {0}.chat_template for all",
          section, sizes.size());
    }
    if (set.chat_template) {
      all.chat_template = set.chat_template;
      keep_shared(wording, set.shared_wording);
    }
    for (std::int64_t i = 0; i < set.dataset.size(); ++i)
      writer.add(set.dataset[i], set.dataset.row(i));
    all.row_keys.insert(all.row_keys.end(), set.row_keys.begin(), set.row_keys.end());
    sizes.push_back(set.dataset.size());
    add_once(origins, set.origin);
    for (const TokenId id : set.turn_end_ids) add_once(all.turn_end_ids, id);
    if (set.thinking_switch) all.thinking_switch = set.thinking_switch;
    all.thinks = all.thinks || set.thinks;
  }
  if (!wording) {
    for (const PreparedSet& set : sets) keep_shared(wording, set.shared_wording);
  }
  all.dataset = std::move(writer).finish();
  all.dataset.set_source_sizes(std::move(sizes));
  all.origin = fmt::to_string(fmt::join(origins, " and "));
  all.shared_wording = wording.value_or(Wording());
  return all;
}

Json decide_thinking(const PreparedSet& set, std::string_view section, Notes& notes) {
  const std::optional<ThinkingSwitch>& thinking = set.thinking_switch;
  const bool thinks = set.thinks;
  if (!thinking || thinking->is_on == thinks) return Json::object();
  notes.info("{}: {} reasoning, so thinking is turned {}, as with `template_args: {{{}: {}}}`",
             section, thinks ? "replies have" : "no reply has", thinks ? "on" : "off",
             thinking->name, thinks);
  return {{thinking->name, thinks}};
}

void summarize_mixture(const Recipe& recipe, const Dataset& train, Notes& notes) {
  const ObjectiveDeclaration objective = objective_of(recipe);
  const std::vector<std::int64_t> sizes = train.source_sizes();
  const Mixture epoch(recipe, sizes);
  for (std::size_t i = 0; i < recipe.dataset.sources.size(); ++i) {
    const std::string key = source_key(recipe.dataset, "dataset", i);
    if (sizes[i] == 0) {
      throw InputError("{}: all of its rows are held out. Add rows, or validate on a file", key);
    }
    notes.info("{}: {} with a weight of {}, so {} of an epoch's {} ({:.3g}%)", key,
               count_of(sizes[i] / objective.examples_per_row, objective.row_noun),
               recipe.dataset.sources[i].weight, human_count(epoch.size_of(i)),
               human_count(epoch.size()),
               100 * static_cast<double>(epoch.size_of(i)) / static_cast<double>(epoch.size()));
  }
}

}  // namespace ftune
