#include "text/tokenizer/normal_form.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <utf8proc.h>

namespace ftune::tokenization {
namespace {

using Code = utf8proc_int32_t;

struct Range {
  Code first;
  Code last;
};

// These ranges cover every character that Unicode 10 to 17 gave a decomposition or a combining
// class, and none that had one before. Hugging Face leaves them as they are.
constexpr auto newer_ranges = std::to_array<Range>({
    {0x07FD, 0x07FD},   {0x0897, 0x08D3},   {0x09FE, 0x09FE},   {0x0C3C, 0x0C3C},
    {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},   {0x1ABF, 0x1AEB},
    {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},   {0xA7F1, 0xA7F4},   {0xA82C, 0xA82C},
    {0xAB69, 0xAB69},   {0x105C9, 0x107BA}, {0x10D24, 0x10F85}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x11383, 0x113D0}, {0x1145E, 0x1145E}, {0x11839, 0x11A99},
    {0x11D42, 0x1612F}, {0x16D68, 0x16FF1}, {0x1CCD6, 0x1CCF9}, {0x1E030, 0x1E6F5},
    {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
});

bool is_newer(Code code) {
  const auto* range = std::ranges::lower_bound(newer_ranges, code, {}, &Range::last);
  return range != newer_ranges.end() && range->first <= code;
}

struct Letter {
  Code code;
  int combining_class;  // Zero for a starter.
  Span origin;
};

std::vector<Letter> decompose(const AlignedText& text, bool compatible) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::vector<Letter> letters;
  letters.reserve(text.size());
  for (std::size_t offset = 0; offset < text.size();) {
    const utf8::Character character = utf8::at(text.bytes(), offset);
    const auto code = static_cast<Code>(character.code);
    if (code < 0x80 || is_newer(code)) {
      letters.push_back({code, 0, text.origin(offset)});
    } else {
      std::array<Code, 18> parts{};  // The longest decomposition, of U+FDFA.
      const auto count =
          utf8proc_decompose_char(code, parts.data(), parts.size(), options, nullptr);
      for (const Code part : std::span(parts).first(count)) {
        letters.push_back(
            {part, utf8proc_get_property(part)->combining_class, text.origin(offset)});
      }
    }
    offset += character.size;
  }
  return letters;
}

// Sorts each run of marks by class. Marks that change places all come from the whole run.
void order_marks(std::vector<Letter>& letters) {
  const auto is_starter = [](const Letter& letter) { return letter.combining_class == 0; };
  for (auto next = letters.begin(); next != letters.end();) {
    const auto first = std::find_if_not(next, letters.end(), is_starter);
    next = std::find_if(first, letters.end(), is_starter);
    const std::span<Letter> marks(first, next);
    if (std::ranges::is_sorted(marks, {}, &Letter::combining_class)) continue;
    const Span origin{marks.front().origin.begin, marks.back().origin.end};
    std::ranges::stable_sort(marks, {}, &Letter::combining_class);
    for (Letter& mark : marks) mark.origin = origin;
  }
}

std::optional<Code> composite(Code first, Code second) {
  constexpr Code first_mark = 0x300;
  if (second < first_mark) return std::nullopt;
  std::array pair{first, second};
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  if (utf8proc_normalize_utf32(pair.data(), 2, options) != 1 || is_newer(pair[0])) {
    return std::nullopt;
  }
  return pair[0];
}

std::vector<Letter> compose(const std::vector<Letter>& letters) {
  std::vector<Letter> result;
  result.reserve(letters.size());
  std::optional<std::size_t> starter;
  for (const Letter& letter : letters) {
    if (starter &&
        (*starter + 1 == result.size() || result.back().combining_class < letter.combining_class)) {
      if (const auto code = composite(result[*starter].code, letter.code)) {
        result[*starter].code = *code;
        for (Letter& part : std::span(result).subspan(*starter)) {
          part.origin.end = letter.origin.end;
        }
        continue;
      }
    }
    if (letter.combining_class == 0) starter = result.size();
    result.push_back(letter);
  }
  return result;
}

}  // namespace

void put_in_form(AlignedText& text, NormalForm form) {
  if (std::ranges::all_of(text.bytes(), [](unsigned char byte) { return byte < 0x80; })) return;

  std::vector<Letter> letters =
      decompose(text, form == NormalForm::nfkc || form == NormalForm::nfkd);
  order_marks(letters);
  if (form == NormalForm::nfc || form == NormalForm::nfkc) letters = compose(letters);

  AlignedText result;
  result.reserve(text.size());
  for (const Letter& letter : letters) result.append(utf8::encode(letter.code), letter.origin);
  text = std::move(result);
}

}  // namespace ftune::tokenization
