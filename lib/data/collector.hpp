#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "data/dataset.hpp"
#include "data/encoder.hpp"
#include "data/notes.hpp"
#include "data/tally.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

// Takes a data set's rows in file order, decides which become examples, and accounts for the rest.
class Collector {
 public:
  // `section` is the recipe's key for the data set. The recipe must outlive the collector.
  Collector(const DatasetRecipe& recipe, std::string section, std::int64_t max_length);

  void add(Encoded row);
  void add_bad(std::string_view source, std::string_view problem);

  // Notes what was cut, dropped, skipped or remarked on. Throws InputError if the recipe doesn't
  // allow it, or if no example is left.
  Dataset finish(Notes& notes) &&;

 private:
  void refuse_rows() const;

  const DatasetRecipe* recipe_;
  std::string section_;
  std::int64_t max_length_;
  DatasetWriter examples_;
  Tally bad_;
  Tally too_long_;  // Dropped or refused.
  Tally cut_;
  Tally cut_to_nothing_;
  Tally without_target_;
  std::map<Remark, Tally> remarks_;
};

}  // namespace ftune
