#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace ftune::rewards {

// A PCRE2 expression over valid UTF-8, whose search is bounded in steps and in memory.
class Regex {
 public:
  // The whole match, then each group; a group that took no part is empty.
  using Match = std::vector<std::string_view>;

  // Throws InputError with the place of a mistake.
  explicit Regex(std::string_view expression);

  // Both throw Error if the search passes its bounds.
  std::optional<Match> first_in(std::string_view text, std::size_t from = 0) const;
  // The last of the matches that don't overlap. The expression must not match empty text.
  std::optional<Match> last_in(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace ftune::rewards
