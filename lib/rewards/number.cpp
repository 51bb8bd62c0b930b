// The patterns here are matched against an outline's kinds, which outline.hpp lists.
#include "rewards/number.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include <fmt/format.h>

#include "rewards/regex.hpp"

namespace ftune::rewards {
namespace {

// A number that what follows doesn't make part of an expression or a list.
constexpr std::string_view alone = R"(
  n (?! [u)]*+ (?: [nv+=] | -[^ws] | ,\(*+[nv+] )    # 2\pi, 3 - x, (2, 3)
      | [ws] [-+] n                                  # 16 eggs - 3
      | [uws]{0,2}+ [,(]? \| w? \(*+ [nv+] )         # 2 cm or maybe 3 cm
)";

// What precedes a number that is part of one. A dash at the start of a line is a bullet.
constexpr std::string_view joined =
    R"( (?: [nv+] | [^.]- | \)\( | [nv][u)]*+[,|]++ | n[ws]?[,(]?\|w? ) \(*+ $ )";

// The start of some mathematics, but for a calculation such as 3 + 4 = 7, whose result comes later.
constexpr std::string_view an_answer = R"(
  (?: (?: [vs]= )? \(*+ {0} | (?! [n+\-()uws]*+ = ) [(\-]*+ (?: [n+] | [vs][-+=] | v[,(.v] ) )
)";

// One number, with nothing but a lead and a unit. {0} is the kinds that can begin a unit.
constexpr std::string_view whole = R"(
  ^ \.*+ (?: [wsA] (?: [wsA.] | (?<=w), )*+ =? | (?: v= | [n+\-()]++= )*+ )
  (?: n | \(n\) ) u? (?: -?{0} [wsu\-.]*+ )? \.*+ $
)";

Regex pattern(std::string_view text) { return Regex(fmt::format("(?x){}", text)); }

// Matches a mark alone, so that no mark can hide the next.
Regex mark_before_answer(std::string_view mark, std::string_view others = "") {
  const std::string answer = fmt::format(an_answer, alone);
  return pattern(fmt::format(R"({} (?= \.*+ {} ) {})", mark, answer, others));
}

// What a model tries out while it thinks is not its answer.
std::string_view after_thought(std::string_view text) {
  static const Regex end = pattern(R"( </(?:seed:)?think> | \[/THINK\] | <channel\|> )");
  const std::optional<Regex::Match> last = end.last_in(text);
  return last ? std::string_view(last->front().end(), text.end()) : text;
}

class Reader {
 public:
  explicit Reader(std::string_view text) : outline_(text) {}

  std::optional<Number> marked_or_whole() const {
    const std::optional<std::string_view> mark = last_mark(outline_.kinds);
    return mark ? after(*mark) : all_of(outline_.kinds, /*is_prose=*/false);
  }

  std::optional<Number> marked_or_last() const {
    const std::optional<std::string_view> mark = last_mark(outline_.kinds);
    return mark ? after(*mark) : last();
  }

 private:
  // `kinds` from the mark that decides to their end.
  static std::optional<std::string_view> last_mark(std::string_view kinds) {
    // "#### 1. Add them" is a Markdown heading, but looks just like "#### 42. That is all". An
    // empty box or tag only repeats the instructions.
    static const std::array rules{
        mark_before_answer(R"(\# (?! n[.)][wsv] ))", R"(| [BT] (?! \.*+ [bt] ))"),
        mark_before_answer("A"), mark_before_answer(R"(\#)")};
    for (const Regex& rule : rules) {
      if (const auto match = rule.last_in(kinds)) return {{match->front().begin(), kinds.end()}};
    }
    return std::nullopt;
  }

  std::optional<Number> after(std::string_view marked) const {
    const std::string_view rest = marked.substr(1);
    if (marked.starts_with('B')) return in_box(marked);
    if (marked.starts_with('T')) {
      // A stop string may have taken the closing tag away.
      const std::string_view inside = rest.substr(0, rest.find('t'));
      const std::optional<std::string_view> mark = last_mark(inside);
      return mark ? after(*mark) : all_of(inside, /*is_prose=*/true);
    }
    static const Regex first = pattern(fmt::format(R"(^ \.*+ (?: [vs]= )? \(*+ ({}))", alone));
    const std::optional<Regex::Match> match = first.first_in(rest);
    return match ? number_at(match->at(1)) : std::nullopt;
  }

  std::optional<Number> in_box(std::string_view marked) const {
    static const Regex one_of_several = pattern(R"(b (?: [uw]? [,|]++ )? $)");
    const std::size_t end = marked.find('b');
    if (end == std::string_view::npos || one_of_several.first_in(just_before(marked))) {
      return std::nullopt;
    }
    return all_of(marked.substr(1, end - 1), /*is_prose=*/false);
  }

  // In a formula, "2 xy" is a product; in prose, "2 men" is not.
  std::optional<Number> all_of(std::string_view kinds, bool is_prose) const {
    static const Regex in_formula = pattern(fmt::format(whole, "w"));
    static const Regex in_prose = pattern(fmt::format(whole, "[ws]"));
    if (!(is_prose ? in_prose : in_formula).first_in(kinds)) return std::nullopt;
    return number_at(kinds.substr(kinds.rfind('n')));
  }

  std::optional<Number> last() const {
    static const Regex ends_text = pattern(fmt::format("^ {} [^+]*+ $", alone));
    static const Regex is_joined = pattern(joined);
    const std::string_view kinds = outline_.kinds;
    const std::string_view rest = kinds.substr(std::min(kinds.rfind('n'), kinds.size()));
    if (!ends_text.first_in(rest) || is_joined.first_in(just_before(rest))) return std::nullopt;
    return number_at(rest);
  }

  std::size_t position(std::string_view kinds) const {
    return kinds.data() - outline_.kinds.data();
  }

  std::string_view just_before(std::string_view kinds) const {
    const std::size_t length = std::min<std::size_t>(position(kinds), 16);
    return {kinds.data() - length, length};
  }

  std::optional<Number> number_at(std::string_view kinds) const {
    const Number found(outline_.tokens.at(position(kinds)));
    return std::isfinite(found.value) ? std::optional(found) : std::nullopt;
  }

  Outline outline_;
};

}  // namespace

std::optional<Number> number_in_completion(std::string_view text) {
  return Reader(after_thought(text)).marked_or_last();
}

std::optional<Number> number_in_row(std::string_view text) {
  return Reader(text).marked_or_whole();
}

bool is_within(double tolerance, const Number& one, const Number& other) {
  const bool are_whole = !one.digits.empty() && !other.digits.empty();
  if (are_whole && tolerance < 1 && one.digits != other.digits) return false;
  return std::abs(one.value - other.value) <= tolerance;
}

}  // namespace ftune::rewards
