#include "text/tokenizer/normalizer.hpp"

#include <algorithm>
#include <utility>

#include <utf8proc.h>

#include "text/tokenizer/normal_form.hpp"
#include "text/tokenizer/pattern.hpp"

namespace ftune::tokenization {
namespace {

using Step = std::function<void(AlignedText&)>;

Step normal_form(NormalForm form) {
  return [form](AlignedText& text) { put_in_form(text, form); };
}

Step replace(const Setting& setting) {
  return [pattern = Pattern::read(setting["pattern"]),
          content = setting["content"].string()](AlignedText& text) {
    AlignedText result;
    result.reserve(text.size());
    std::size_t done = 0;
    for (const Span match : pattern.find_all(text.bytes())) {
      result.append(text, {done, match.begin});
      // What fills an empty match counts as part of the character before it.
      const bool empty = match.begin == match.end;
      result.append(content, empty ? text.origin(std::max<std::size_t>(match.begin, 1) - 1)
                                   : text.origin(match));
      done = match.end;
    }
    result.append(text, {done, text.size()});
    text = std::move(result);
  };
}

Step prepend(const Setting& setting) {
  return [prefix = setting["prepend"].string()](AlignedText& text) {
    if (text.size() == 0) return;
    AlignedText result;
    result.append(prefix, text.origin(0));
    result.append(text, {0, text.size()});
    text = std::move(result);
  };
}

Step strip(const Setting& setting) {
  return [left = setting["strip_left"].flag_or(true),
          right = setting["strip_right"].flag_or(true)](AlignedText& text) {
    Span kept{0, text.size()};
    if (left) kept.begin = utf8::leading_space(text.bytes());
    if (right) kept.end -= utf8::trailing_space(slice(text.bytes(), kept));
    AlignedText result;
    result.append(text, kept);
    text = std::move(result);
  };
}

void lowercase(AlignedText& text) {
  AlignedText result;
  result.reserve(text.size());
  for (std::size_t offset = 0; offset < text.size();) {
    const auto [code, size] = utf8::at(text.bytes(), offset);
    const auto lower = utf8proc_tolower(static_cast<utf8proc_int32_t>(code));
    // The one letter whose lower case is two characters.
    result.append(code == U'İ' ? "i\u0307" : utf8::encode(lower), text.origin(offset));
    offset += size;
  }
  text = std::move(result);
}

Step read_step(const Setting& setting) {
  const std::string& type = setting["type"].string();
  if (type == "NFC") return normal_form(NormalForm::nfc);
  if (type == "NFD") return normal_form(NormalForm::nfd);
  if (type == "NFKC") return normal_form(NormalForm::nfkc);
  if (type == "NFKD") return normal_form(NormalForm::nfkd);
  if (type == "Replace") return replace(setting);
  if (type == "Prepend") return prepend(setting);
  if (type == "Strip") return strip(setting);
  if (type == "Lowercase") return lowercase;
  setting["type"].unsupported(
      "NFC, NFD, NFKC, NFKD, Replace, Prepend, Strip, Lowercase or Sequence");
}

}  // namespace

Normalizer::Normalizer(const Setting& setting) {
  for (const Setting& step : setting.steps("normalizers")) steps_.push_back(read_step(step));
}

AlignedText Normalizer::apply(AlignedText text) const {
  for (const Step& step : steps_) step(text);
  return text;
}

std::string Normalizer::apply(std::string_view text) const {
  return std::string(apply(AlignedText(text, {0, text.size()})).bytes());
}

}  // namespace ftune::tokenization
