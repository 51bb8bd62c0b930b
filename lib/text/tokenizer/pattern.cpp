#include "text/tokenizer/pattern.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include <pcre2.h>

#include "support/error.hpp"
#include "text/utf8.hpp"

namespace ftune::tokenization {
namespace {

bool is_one_of(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

// Rewrites an Oniguruma expression for PCRE2.
class Translator {
 public:
  explicit Translator(std::string_view expression) : rest_(expression) {}

  std::string translate() {
    if (rest_.starts_with("(?i)")) result_ += take(4);
    while (!rest_.empty()) {
      if (rest_.starts_with('\\')) {
        escape();
      } else if (in_class_) {
        class_member();
      } else if (rest_.starts_with('[')) {
        result_ += take(rest_.starts_with("[^") ? 2 : 1);
        if (rest_.starts_with(']')) result_ += take(1);
        in_class_ = true;
      } else if (rest_.starts_with("(?") || rest_.starts_with("(*")) {
        group();
      } else if (rest_.starts_with('{')) {
        repeat();
      } else {
        result_ += take(1);
      }
    }
    return result_;
  }

 private:
  [[noreturn]] static void refuse(std::string_view construct) {
    throw Error("an expression without {}", utf8::repair(construct));
  }

  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // What the braces hold, after the escape `name`.
  std::string_view take_argument(std::string_view name) {
    const std::size_t close = rest_.find('}');
    if (!rest_.starts_with('{') || close == std::string_view::npos) refuse(name);
    return take(close + 1).substr(1, close - 1);
  }

  void class_member() {
    if (rest_.starts_with('[')) refuse("a class within a class");
    if (rest_.starts_with("&&")) refuse("&&");
    in_class_ = !rest_.starts_with(']');
    result_ += take(1);
  }

  void group() {
    for (const std::string_view opening : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
      if (rest_.starts_with(opening)) {
        result_ += take(opening.size());
        return;
      }
    }
    refuse(take(3));
  }

  // {n,m}+ and {n}? can be a repeat of a repeat to Oniguruma, but never are to PCRE2.
  void repeat() {
    const std::size_t close = rest_.find_first_not_of("0123456789,", 1);
    if (close != std::string_view::npos) {
      const std::string_view end = rest_.substr(close, 2);
      if (end == "}+" || (end == "}?" && rest_.find(',') > close)) refuse(take(close + 2));
    }
    result_ += take(1);
  }

  void escape() {
    // Outside a class, Oniguruma's \w also takes Latin-1's superscripts and fractions.
    constexpr std::string_view word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    constexpr std::string_view latin = "²³¹¼½¾";

    const std::string_view name = take(2);
    const char letter = name.back();
    const bool alphanumeric = (letter >= '0' && letter <= '9') ||
                              (letter >= 'A' && letter <= 'Z') || (letter >= 'a' && letter <= 'z');
    if (!alphanumeric || is_one_of(letter, "dDfnrtAzZ")) {
      result_ += name;
    } else if (letter == 's' || letter == 'S') {
      result_ += letter == 's' ? R"(\p{White_Space})" : R"(\P{White_Space})";  // Not U+180E.
    } else if (letter == 'w' && in_class_) {
      result_ += word;
    } else if (is_one_of(letter, "wW") && !in_class_) {
      result_ += fmt::format("[{}{}{}]", letter == 'W' ? "^" : "", word, latin);
    } else if (letter == 'u' || letter == 'x') {
      result_ += fmt::format(R"(\x{{{}}})", letter == 'u' ? take(4) : take_argument(name));
    } else if (letter == 'p' || letter == 'P') {
      // Left to itself, PCRE2 takes a script to include the punctuation that is used with it.
      const std::string_view property = take_argument(name);
      const bool category =
          !property.empty() && property.size() <= 2 && is_one_of(property.front(), "CLMNPSZ");
      result_ += fmt::format("{}{{{}{}}}", name, category ? "" : "sc:", property);
    } else {
      refuse(name);
    }
  }

  std::string_view rest_;
  std::string result_;
  bool in_class_ = false;
};

std::string describe_status(int status) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(status, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// What a search writes to; each thread has its own.
struct Workspace {
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Pattern::Pattern(std::string_view source, Syntax syntax) {
  const bool literal = syntax == Syntax::literal;
  // To Oniguruma, ^ and $ are always the ends of a line, and only \n ends one.
  const std::string expression =
      literal ? std::string(source) : "(*LF)(*UCP)(?m)" + Translator(source).translate();
  int status = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                            PCRE2_UTF | (literal ? PCRE2_LITERAL : 0), &status, &offset, nullptr),
              pcre2_code_free);
  if (!code_) throw Error("an expression that PCRE2 can read ({})", describe_status(status));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // If it can't, matching is only slower.
}

Pattern Pattern::read(const Setting& setting) {
  const bool literal = setting["Regex"].is_absent();
  const Setting source = setting[literal ? "String" : "Regex"];
  const std::string& text = source.string();
  try {
    return {text, literal ? Syntax::literal : Syntax::oniguruma};
  } catch (const Error& wanted) {
    source.unsupported(wanted.what());
  }
}

Pattern Pattern::regex(std::string_view expression) { return {expression, Syntax::oniguruma}; }

std::vector<Span> Pattern::find_all(std::string_view text) const {
  std::vector<Span> matches;
  if (text.empty()) return matches;

  thread_local const Workspace workspace;
  // Enough to backtrack over the whole text many times, but not to hang on a runaway pattern.
  pcre2_set_match_limit(workspace.context.get(),
                        std::min<std::size_t>(10'000'000 + 100 * text.size(),
                                              std::numeric_limits<std::uint32_t>::max()));
  const auto search = [&](std::size_t from, std::uint32_t options) {
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, workspace.match.get(),
                       workspace.context.get());
  };

  for (std::size_t from = 0;;) {
    int status = search(from, 0);
    // A group that repeats over a long run outgrows the JIT's stack; the interpreter uses the heap.
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(from, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) {
      throw InputError("the tokenizer's pattern gave up on this text: {}. Shorten the text",
                       describe_status(status));
    }

    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(workspace.match.get());
    const Span match{ends[0], ends[1]};
    if (matches.empty() || match.end > matches.back().end) matches.push_back(match);
    if (match.begin == text.size()) break;
    from = match.end + (match.begin == match.end ? utf8::at(text, match.end).size : 0);
  }
  return matches;
}

}  // namespace ftune::tokenization
