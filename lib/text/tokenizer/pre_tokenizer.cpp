#include "text/tokenizer/pre_tokenizer.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include <utf8proc.h>

#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/pattern.hpp"

namespace ftune::tokenization {
namespace {

using Step = std::function<void(Words&)>;

// What becomes of the delimiters at which a word is cut.
enum class Behavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

// Whether a stretch of text joins the stretch before it, given which of them are delimiters.
bool joins(Behavior behavior, bool previous, bool current) {
  switch (behavior) {
    case Behavior::merged_with_previous: return current && !previous;
    case Behavior::merged_with_next: return previous && !current;
    case Behavior::contiguous: return previous == current;
    default: return false;
  }
}

// Cuts each word at the delimiters that `find` returns for it; if `invert`, at all the rest.
template <typename Find>
void cut(Words& words, Behavior behavior, bool invert, const Find& find) {
  std::vector<Span> parts;
  for (const Span word : words.parts) {
    const std::size_t first = parts.size();
    std::size_t done = word.begin;
    bool previous = false;
    const auto add = [&](std::size_t end, bool delimiter) {
      if (parts.size() > first && joins(behavior, previous, delimiter)) {
        parts.back().end = end;
      } else if (!delimiter || behavior != Behavior::removed) {
        parts.push_back({done, end});
      }
      previous = delimiter;
      done = end;
    };
    for (const Span match : find(slice(words.text.bytes(), word))) {
      if (done < word.begin + match.begin) add(word.begin + match.begin, invert);
      add(word.begin + match.end, !invert);
    }
    if (done < word.end) add(word.end, invert);
  }
  std::erase_if(parts, [](Span part) { return part.begin == part.end; });
  words.parts = std::move(parts);
}

template <typename Predicate>
void cut_at_characters(Words& words, Behavior behavior, const Predicate& is_delimiter) {
  cut(words, behavior, false, [&](std::string_view word) {
    std::vector<Span> matches;
    for (std::size_t offset = 0; offset < word.size();) {
      const auto [code, size] = utf8::at(word, offset);
      if (is_delimiter(code)) matches.push_back({offset, offset + size});
      offset += size;
    }
    return matches;
  });
}

// Replaces each word with what `write(word, result)` appends to `result`.
template <typename Write>
void respell(Words& words, const Write& write) {
  AlignedText result;
  result.reserve(2 * words.text.size());
  for (Span& word : words.parts) {
    const std::size_t begin = result.size();
    write(word, result);
    word = {begin, result.size()};
  }
  words.text = std::move(result);
}

Behavior read_behavior(const Setting& setting) {
  const std::string& name = setting.string();
  if (name == "Removed") return Behavior::removed;
  if (name == "Isolated") return Behavior::isolated;
  if (name == "MergedWithPrevious") return Behavior::merged_with_previous;
  if (name == "MergedWithNext") return Behavior::merged_with_next;
  if (name == "Contiguous") return Behavior::contiguous;
  setting.unsupported("Removed, Isolated, MergedWithPrevious, MergedWithNext or Contiguous");
}

Step split(Pattern pattern, Behavior behavior, bool invert) {
  return [pattern = std::move(pattern), behavior, invert](Words& words) {
    cut(words, behavior, invert, [&](std::string_view word) { return pattern.find_all(word); });
  };
}

Step digits(const Setting& setting) {
  const bool individual = setting["individual_digits"].flag_or(false);
  return [behavior = individual ? Behavior::isolated : Behavior::contiguous](Words& words) {
    cut_at_characters(words, behavior, [](char32_t code) {
      const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
      return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
    });
  };
}

void add_prefix_space(Words& words) {
  respell(words, [&](Span word, AlignedText& result) {
    if (words.text.bytes()[word.begin] != ' ') result.append(" ", words.text.origin(word.begin));
    result.append(words.text, word);
  });
}

void spell_bytes(Words& words) {
  respell(words, [&](Span word, AlignedText& result) {
    for (std::size_t offset = word.begin; offset < word.end; ++offset) {
      result.append(byte_level_character(words.text.bytes()[offset]), words.text.origin(offset));
    }
  });
}

Step byte_level(const Setting& setting) {
  constexpr std::string_view gpt2_words =
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  return
      [prefix = setting["add_prefix_space"].flag_or(true),
       use_regex = setting["use_regex"].flag_or(true),
       split_words = split(Pattern::regex(gpt2_words), Behavior::isolated, false)](Words& words) {
        if (prefix) add_prefix_space(words);
        if (use_regex) split_words(words);
        spell_bytes(words);
      };
}

void mark_spaces(Words& words, const Metaspace& metaspace) {
  const AlignedText& text = words.text;
  respell(words, [&](Span word, AlignedText& result) {
    const std::string_view bytes = slice(text.bytes(), word);
    const bool wants_mark =
        metaspace.prepend == Metaspace::Prepend::always ||
        (metaspace.prepend == Metaspace::Prepend::first && text.origin(word).begin == 0);
    if (wants_mark && !bytes.starts_with(' ') && !bytes.starts_with(metaspace.mark)) {
      result.append(metaspace.mark, text.origin(word.begin));
    }
    for (std::size_t offset = word.begin; offset < word.end; ++offset) {
      const std::string_view byte = text.bytes().substr(offset, 1);
      result.append(byte == " " ? metaspace.mark : byte, text.origin(offset));
    }
  });
}

Step metaspace(const Setting& setting) {
  return [options = Metaspace(setting), split = setting["split"].flag_or(true)](Words& words) {
    mark_spaces(words, options);
    if (!split) return;
    const char32_t mark = utf8::at(options.mark, 0).code;
    cut_at_characters(words, Behavior::merged_with_next,
                      [mark](char32_t code) { return code == mark; });
  };
}

Step read_step(const Setting& setting) {
  const std::string& type = setting["type"].string();
  if (type == "ByteLevel") return byte_level(setting);
  if (type == "Digits") return digits(setting);
  if (type == "Metaspace") return metaspace(setting);
  if (type == "Split") {
    return split(Pattern::read(setting["pattern"]), read_behavior(setting["behavior"]),
                 setting["invert"].flag_or(false));
  }
  setting["type"].unsupported("ByteLevel, Digits, Metaspace, Split or Sequence");
}

}  // namespace

PreTokenizer::PreTokenizer(const Setting& setting) {
  for (const Setting& step : setting.steps("pretokenizers")) steps_.push_back(read_step(step));
}

Words PreTokenizer::apply(const AlignedText& text, Span part) const {
  Words words{.parts = {{0, part.end - part.begin}}};
  words.text.append(text, part);
  for (const Step& step : steps_) step(words);
  return words;
}

Metaspace::Metaspace(const Setting& setting) : mark(setting["replacement"].character()) {
  const std::string scheme = setting["prepend_scheme"].string_or("always");
  if (scheme == "never" || !setting["add_prefix_space"].flag_or(true)) {
    prepend = Prepend::never;
  } else if (scheme == "first") {
    prepend = Prepend::first;
  } else if (scheme != "always") {
    setting["prepend_scheme"].unsupported("always, first or never");
  }
}

}  // namespace ftune::tokenization
