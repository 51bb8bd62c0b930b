#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/dataset.hpp"
#include "data/encoded.hpp"
#include "data/notes.hpp"
#include "data/tally.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// Takes a data set's rows in file order, decides which become examples, and accounts for the rest.
class Collector {
 public:
  // `section` is the recipe's key for the data set. The recipe must outlive the collector.
  Collector(const DatasetRecipe& recipe, std::string section, std::int64_t max_length);

  void add(const std::string& source, EncodedRow row);
  // One labelled reply, or a pair's two, which are kept together or not at all.
  void add_judged(const std::string& source, EncodedRow row);
  void add_bad(std::string_view source, std::string_view problem);

  std::int64_t example_count() const { return example_count_; }
  // The tokens that ended the replies, the most frequent first.
  std::vector<TokenId> turn_end_ids() const;
  // Whether thinking was on for any reply; nothing if there was no chat.
  std::optional<bool> thinks() const { return thinks_; }
  Wording shared_wording() const { return wording_.value_or(Wording()); }

  // Notes what was cut, dropped, skipped or remarked on. Throws InputError if the recipe doesn't
  // allow it, or if no example is left.
  Dataset finish(Notes& notes) &&;

 private:
  void keep(const Example& example, std::string_view verdict = {});
  bool fit(Example& example);
  void note_kept(const std::string& source, const EncodedRow& row);
  void add_in_parts(const Example& text, std::size_t shared_start);
  void refuse_rows() const;

  const DatasetRecipe* recipe_;
  std::string section_;
  std::int64_t max_length_;
  DatasetWriter examples_;
  std::int64_t example_count_ = 0;
  Tally bad_;
  Tally too_long_;  // Dropped or refused.
  Tally cut_;
  Tally pictures_cut_;
  Tally cut_to_nothing_;
  Tally without_target_;
  Tally split_;
  Tally tied_;
  Tally cut_to_a_tie_;
  RemarkTally remarks_;
  std::map<TokenId, std::int64_t> turn_ends_;
  std::optional<bool> thinks_;
  std::optional<Wording> wording_;
};

}  // namespace ftune
