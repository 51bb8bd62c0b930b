#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/span.hpp"
#include "text/tokenizer/setting.hpp"

struct pcre2_real_code_8;

namespace ftune::tokenization {

// What to search for in valid UTF-8. Hugging Face's regular expressions are Oniguruma's; they run
// here on PCRE2, and whatever the two would read differently is translated or refused.
class Pattern {
 public:
  // From {"String": ...} or {"Regex": ...}.
  static Pattern read(const Setting& setting);
  // For the program's own patterns.
  static Pattern regex(std::string_view expression);

  // From left to right. An empty match doesn't count where another match has just ended.
  std::vector<Span> find_all(std::string_view text) const;

 private:
  enum class Syntax { literal, oniguruma };
  Pattern(std::string_view source, Syntax syntax);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace ftune::tokenization
