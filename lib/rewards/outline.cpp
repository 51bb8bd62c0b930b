#include "rewards/outline.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <limits>

#include <fmt/format.h>

#include "rewards/regex.hpp"

namespace ftune::rewards {
namespace {

// Its groups are the sign, which 10-3 lacks, the numerator, and the denominator if there is one.
constexpr std::string_view number = R"(
  ( (?<=\{) [-−]\x20 | (?<![0-9a-z_\p{Greek})\]}]) (?: [-−–] (?: \x20 (?=\\) )? | \+ ) )?+
  (?: \\? \p{Sc} )?
  (?| \\[dtc]?frac \x20? (?| \{ (-?[0-9]++) \} | ([0-9]) ) \x20? (?| \{ ([0-9]++) \} | ([0-9]) )
    | ( (?: (?: [0-9]{1,3} (?: (?: ,\\!\x20? | , | \{,\} | \\, ) [0-9]{3} (?![0-9]) )++ | [0-9]++ )
            (?: \.[0-9]++ )?
          | (?<![\w.]) \.[0-9]++ )
        (?: e[-+]?[0-9]++ )? )
      (?: (?: / | \x20/\x20 ) ([0-9]++) )? )
)";

struct Rule {
  char kind;
  std::string_view pattern;  // Captures nothing.
};

// Kinds that `Outline` turns into others, by what came before.
constexpr char nothing = ' ';
constexpr char opens_font = 'F';
constexpr char opens_text = 'X';
constexpr char exponent = '^';  // Of a unit, as in cm², or of a number.
constexpr char letter = 'l';    // One that may be a word or a unit, as in "a" and "5 m".

// The first that matches is taken.
constexpr std::array rules{
    Rule{'#', R"( \#{4,}+ )"},
    Rule{'A', R"( \b answer [\s*]{0,9}+ (?: is\b | : ) )"},
    Rule{'B', R"( \\ (?: boxed | fbox ) \x20? \{ )"},
    Rule{'T', "<answer>"},
    Rule{'t', "</answer>"},
    Rule{'u', R"( \\?% | (?: ° | \^\\circ | \^\{\\circ\} | \\degree ) (?: [CF]\b )? )"},
    Rule{exponent, R"( \^ (?: [23] (?![0-9]) | \{[23]\} ) | [²³] )"},
    // Signs that are mathematics only where they touch a number.
    Rule{'+', R"( (?<=[\w)]) (?: \*{1,2}+ | \x20\*\x20 ) (?=[\w(]) | (?<=\w) _ (?=[\w{])
                | (?<=[0-9]) (?: (?: [.:] | \x20:\x20 ) (?=[0-9]) | \. (?=\\[a-z]) | \| )
                | (?<=[0-9)]) (?: \( | (?: ! | \.{3} ) (?=[$}\\]) )
                | (?: (?<=\w) \( | \| ) (?=-?[0-9]) )"},
    // Words that make another number of the one beside them.
    Rule{'+', R"( (?: pi | sqrt | sin | cos | tan | log | ln | exp | plus | minus | negative
                    | squared | cubed | factorial | hundred | thousand | (?: m | b | tr ) illion
                    | root\x20of | divided\x20by | to\x20the\x20power\x20of
                    | bn | halves | thirds | fourths | and\x20a\x20half
                    | (?: times | over | (?: out | half )\x20of | twice | than | not | isn['’]t )
                      (?= [\x20}$]{1,3}+ [0-9] ) ) \b
                | (?<=[0-9]) [百千万亿] )"},
    Rule{'?', R"( </?[a-z_|]{2,20}> | [-=]> | [→⇒∴|] | \\(?:rightarrow|implies|therefore)\b )"},
    Rule{'+', R"( [<>!]= | \\[{}] )"},
    Rule{opens_text, R"( \\ (?: text[a-z]{0,6} | mbox | mathrm ) \x20? \{ )"},
    Rule{opens_font, R"( \\ (?: math(?:bf|it|sf) | bm | boldsymbol ) \x20? \{ )"},
    Rule{nothing, R"( [\h\r*_~`&] | \\?\p{Sc} | \\[,;:!\x20()\[\]] | <<[^<>\n]{1,80}+>>
                    | \\ (?: q?quad | left | right | displaystyle | boxed ) (?![a-z]) )"},
    Rule{'.', R"( [.:\n] | \\\\ | \\(?:begin|end)\{(?:align|equation|gather)[a-z*]*+\} )"},
    Rule{'=', R"( [=≈] | \\approx\b )"},
    Rule{',', R"( [,;] | \b (?: and | to ) \b )"},
    Rule{'|', R"( \b or \b )"},
    Rule{'-', "[-−–/]"},
    Rule{'(', R"( [(\[{] )"},
    Rule{')', R"( [)\]}] )"},
    Rule{'+', R"( \\[a-z]++ | [\p{Sm}\p{No}^·] )"},
    Rule{'w', R"( (?: [kcm]m | [km]g | ml | lbs? | oz | ft | mph | min | hrs? | sec | usd | [ap]m
                    | st | nd | rd | th ) \b )"},
    Rule{'v', R"( (?<=[0-9]) [a-z\p{Greek}]{1,3}+ (?!\p{L}) | [a-z\p{Greek}]++ (?=[0-9]) )"},
    Rule{'w', R"( \p{L}++ ['’] \p{L}++ | \p{L}{4,}+ | [^\P{L}a-z\p{Greek}]++ )"},
    Rule{'s', R"( \p{L}{2,}+ )"},
    Rule{letter, R"( (?-i: [aAImgshlL] ) )"},
    Rule{'v', R"( \p{L} )"},
    Rule{'?', "."},
};

// A number, or else one of the rules, whose patterns are its last groups.
Regex any_token() {
  std::string pattern = fmt::format(R"((?xis) \G (?: {})", number);
  for (const Rule& rule : rules) pattern += fmt::format(" | ({})", rule.pattern);
  return Regex(pattern + ')');
}

char kind_of(const Regex::Match& match) {
  const auto groups = match.end() - rules.size();
  const auto found = std::find_if_not(groups, match.end(), std::mem_fn(&std::string_view::empty));
  return found == match.end() ? 'n' : rules.at(found - groups).kind;
}

// NaN if it is out of range.
double value_of(std::string_view spelling) {
  double value = std::numeric_limits<double>::quiet_NaN();
  std::from_chars(spelling.data(), spelling.data() + spelling.size(), value);
  return value;
}

// Within \text{}, letters are a word or a unit, but for those that are set upright in formulas.
char kind_of_letters(char kind, std::string_view token, bool in_text, char before) {
  if (in_text && token.find_first_not_of("eixyπ") != std::string_view::npos) return 'w';
  if (kind != letter) return kind;
  return before == '-' || before == '+' ? 'v' : 's';
}

}  // namespace

Outline::Outline(std::string_view text) {
  static const Regex token_pattern = any_token();
  std::string open;  // The kinds of the braces that are open.
  for (std::size_t at = 0; at < text.size();) {
    const Regex::Match match = token_pattern.first_in(text, at).value();
    const std::string_view token = match.front();
    at += token.size();
    const char before = kinds.empty() ? nothing : kinds.back();
    char kind = kind_of(match);
    if (kind == opens_font || kind == opens_text || kind == 'B' || token == "{") {
      open += kind;
    } else if (token == "}" && !open.empty()) {
      kind = open.back() == '(' ? ')' : open.back() == 'B' ? 'b' : nothing;
      open.pop_back();
    } else if (kind == 's' || kind == 'v' || kind == letter) {
      kind = kind_of_letters(kind, token, open.ends_with(opens_text), before);
    } else if (kind == exponent) {
      kind = before == 'w' || before == 's' ? nothing : '+';
    }
    if (kind == nothing || kind == opens_font || kind == opens_text) continue;
    kinds += kind;
    tokens.push_back(token);
  }
}

Number::Number(std::string_view token) {
  // Only after a brace is "- 3" a number.
  static const Regex parts(fmt::format("(?xi) (?<=.) {}", number));
  const std::string braced = fmt::format("{{{}", token);
  const Regex::Match match = parts.first_in(braced).value();
  std::string numerator(match.at(2));
  std::erase_if(numerator, [](char symbol) {
    return std::string_view(",{}\\! ").find(symbol) != std::string_view::npos;
  });
  const std::string_view sign = match.at(1);
  const std::string_view denominator = match.at(3);
  value = value_of(numerator) / (denominator.empty() ? 1 : value_of(denominator));
  if (!sign.empty() && sign != "+") value = -value;
  if (denominator.empty() && numerator.find_first_of(".eE") == std::string::npos) {
    digits = numerator.substr(std::min(numerator.find_first_not_of('0'), numerator.size()));
  }
}

}  // namespace ftune::rewards
