#pragma once

#include <map>
#include <string>
#include <string_view>

#include "data/notes.hpp"
#include "data/tally.hpp"

namespace ftune {

// What a user should know about a row that is used all the same.
enum class Remark {
  several_examples,
  reply_without_stop,
  reply_without_end,
  token_across_marker,
  own_system_prompt,
  text_given_up,
  special_token_in_text,
  history_cut,
  pictures_cut,
};

using Remarks = std::map<Remark, std::string>;  // Each with a detail, which may be empty.

class RemarkTally {
 public:
  void add(std::string_view source, const Remarks& remarks);
  // A line for each kind. `subject` is the recipe's key for the data set, or a file's name.
  void report(std::string_view subject, Notes& notes) const;

 private:
  std::map<Remark, Tally> rows_;
};

}  // namespace ftune
