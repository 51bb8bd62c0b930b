#include "rewards/number.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <string>

#include "rewards/regex.hpp"

namespace ftune::rewards {
namespace {

// Its groups are the sign, the numerator, and the denominator if there is one.
constexpr std::string_view number = R"(
  ( (?<![\w)\]}]) [-−] )?                   # Not the minus of 10-3.
  (?: \\? [$€£] )?
  (?| \\[dt]?frac \{ (-?[0-9]++) \} \{ ([0-9]++) \}
    | ( (?: (?: [0-9]{1,3} (?: (?: ,\\! | , | \{,\} | \\, ) [0-9]{3} (?![0-9]) )++ | [0-9]++ )
            (?: \.[0-9]++ )?
          | (?<![\w.]) \.[0-9]++ )
        (?: e[-+]?[0-9]++ )? )
      (?: / ([0-9]++) )? )
)";

// Only decoration may follow ####, since Markdown's headings begin with it too.
constexpr std::string_view after_mark = R"(
  (?: \#{4} (?! [ *]* [0-9]++ [.)] [ *]++ \p{L} ) [\s*$]*?
    | \\boxed \s* \{ [^}0-9]{0,80}?
    | <answer> [^<0-9]{0,200}? )
)";
// "#### 1. Add them" is a heading, but looks just like "#### 42. That is all".
constexpr std::string_view after_doubtful_mark = R"( \#{4} [ *]*? )";
constexpr std::string_view after_phrase = R"( \b answer [\s*]*+ (?: is\b | : ) [\s:*$\\(\[]*? )";

Regex number_after(std::string_view lead) {
  return Regex(std::string("(?xi)").append(lead).append(number));
}

// NaN if it is out of range.
double value_of(std::string_view spelling) {
  std::string plain(spelling);
  std::erase_if(plain, [](char letter) {
    return std::string_view(",{}\\!").find(letter) != std::string_view::npos;
  });
  double value = std::numeric_limits<double>::quiet_NaN();
  std::from_chars(plain.data(), plain.data() + plain.size(), value);
  return value;
}

}  // namespace

std::optional<double> find_answer(std::string_view text) {
  static const std::array rules{number_after(after_mark), number_after(after_phrase),
                                number_after(after_doubtful_mark), number_after("")};
  for (const Regex& rule : rules) {
    const std::optional<Regex::Match> match = rule.last_in(text);
    if (!match) continue;
    const std::string_view sign = match->at(1);
    const std::string_view denominator = match->at(3);
    const double size = value_of(match->at(2)) / (denominator.empty() ? 1 : value_of(denominator));
    if (!std::isfinite(size)) return std::nullopt;
    return sign.empty() ? size : -size;
  }
  return std::nullopt;
}

}  // namespace ftune::rewards
