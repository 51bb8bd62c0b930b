// Prose and LaTeX, reduced to what decides whether a number in them is an answer or only a part of
// one. `\boxed{2\sqrt{3}} cm` becomes `Bn+(n)bw`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ftune::rewards {

// `kinds` has a letter for each token. Blanks, fonts, currency signs and math delimiters have none.
//
//   n  a number, with its sign          +  an operator or any other piece of mathematics
//   u  a percent or degree sign         -  a dash or a slash, which prose has too
//   w  a word                           =  an equals sign
//   s  a short word, or a product: xy   ,  a comma, a semicolon, "and" or "to"
//   v  a variable                       |  "or"
//   #  ####                             (  an opening bracket or brace; ) closes it
//   A  "answer is" or "answer:"         .  a full stop, a colon or a line's end
//   B  \boxed{, which b closes          ?  anything else
//   T  <answer>, which t closes
struct Outline {
  explicit Outline(std::string_view text);  // In valid UTF-8. It must outlive this.

  std::string kinds;
  std::vector<std::string_view> tokens;
};

// The number that a token of the kind n spells.
struct Number {
  explicit Number(std::string_view token);

  double value;        // Not finite if it is out of range, or divided by 0.
  std::string digits;  // Of a whole number, which may have more than a double holds; else empty.
};

}  // namespace ftune::rewards
