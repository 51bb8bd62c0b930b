#include "data/pictures/seams.hpp"

#include "data/masks.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

constexpr std::string_view kSeam = "~26051937~";

// To all the strings in `value`. Returns whether any needed one.
bool add_seams_within(Json& value, const std::string& token) {
  bool has_added = false;
  if (value.is_structured()) {
    for (Json& item : value) has_added = add_seams_within(item, token) || has_added;
  } else if (value.is_string()) {
    auto& text = value.get_ref<std::string&>();
    std::string parted;
    std::size_t copied = 0;
    for (std::size_t at = 0; (at = text.find(token, copied)) != std::string::npos; copied = at + 1)
      parted.append(text, copied, at + 1 - copied).append(kSeam);
    has_added = copied > 0;
    if (has_added) text = parted.append(text, copied);
  }
  return has_added;
}

}  // namespace

void add_seams(Conversation& conversation, std::span<const std::string> tokens) {
  for (const std::string& token : tokens) {
    if (token.empty()) continue;
    add_seams_within(conversation.tools, token);
    for (Json& message : conversation.messages) {
      // Masks go by bytes, which a seam would move.
      if (add_seams_within(message, token) && (has_masked_bytes(message) || begun_size(message)))
        throw InputError("a reply that is learnt only in part spells {}; remove it", token);
    }
  }
}

Encoding encode_between_seams(std::string_view text, const Tokenizer& tokenizer) {
  std::size_t seam = text.find(kSeam);
  Encoding whole = tokenizer.encode(text.substr(0, seam), Tokenizer::Specials::none);
  while (seam != std::string_view::npos) {
    const std::size_t begin = seam + kSeam.size();
    seam = text.find(kSeam, begin);
    const Encoding part =
        tokenizer.encode(text.substr(0, seam).substr(begin), Tokenizer::Specials::none);
    whole.ids.insert(whole.ids.end(), part.ids.begin(), part.ids.end());
    for (const Span span : part.spans)
      whole.spans.push_back({begin + span.begin, begin + span.end});
  }
  return whole;
}

}  // namespace ftune
