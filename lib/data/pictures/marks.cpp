#include "data/pictures/marks.hpp"

#include <algorithm>

#include "data/messages.hpp"
#include "support/base64.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

// A mark is this, JSON in base64, and a tilde.
constexpr std::string_view kPictureStem = "~73915408~";

std::string mark_holding(const Json& value) {
  return fmt::format("{}{}~", kPictureStem, to_base64(value.dump()));
}

// Of the mark that `text` starts with: a part, or a list of a digest, a height and a width.
Json held_by_mark(std::string_view text) {
  text.remove_prefix(kPictureStem.size());
  const std::string json = from_base64(text.substr(0, text.find('~'))).value_or("");
  Json held = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  const auto is_side = [&](std::size_t i) {
    return held[i].is_number_unsigned() && held[i] > 0 && held[i] < (1 << 30);
  };
  const bool is_read =
      held.is_array() && held.size() == 3 && held[0].is_string() && is_side(1) && is_side(2);
  if (!is_read && !is_picture_part(held)) refuse_forged_mark();
  return held;
}

}  // namespace

bool is_picture_part(const Json& part) {
  if (!part.contains("type")) return false;
  const Json& type = part.at("type");
  return type == "image" || type == "image_url" || type == "input_image";
}

bool holds_picture_part(const Json& value) {
  return is_picture_part(value) ||
         (value.is_structured() && std::ranges::any_of(value, holds_picture_part));
}

std::string mark_of_part(const Json& part) { return mark_holding(part); }

std::string mark_of(const Picture& picture) {
  return mark_holding(Json::array({picture.digest, picture.size.height, picture.size.width}));
}

bool has_picture_mark(std::string_view text) {
  return text.find(kPictureStem) != std::string_view::npos;
}

std::string replace_parts(std::string_view text,
                          const std::function<std::string(const Json&)>& replacement) {
  const std::vector<Span> spans = text_around_marks(text);
  std::string replaced(spans.front().of(text));
  for (std::size_t i = 1; i < spans.size(); ++i) {
    const std::string_view mark = Span{spans[i - 1].end, spans[i].begin}.of(text);
    const Json held = held_by_mark(mark);
    replaced += held.is_object() ? replacement(held) : std::string(mark);
    replaced += spans[i].of(text);
  }
  return replaced;
}

std::vector<Picture> marked_pictures(const Json& messages) {
  std::vector<Picture> pictures;
  for (const Json& message : messages) {
    const std::string_view text = content_of(message);
    if (!has_picture_mark(text)) continue;
    for (const Span before : text_around_marks(text)) {
      if (before.end == text.size()) continue;
      const Json held = held_by_mark(text.substr(before.end));
      if (!held.is_array()) refuse_forged_mark();
      pictures.push_back({.digest = held[0].get<std::string>(),
                          .size = {held[1].get<std::int32_t>(), held[2].get<std::int32_t>()}});
    }
  }
  return pictures;
}

std::vector<Span> text_around_marks(std::string_view text) {
  std::vector<Span> spans;
  std::size_t begin = 0;
  for (std::size_t at = 0; (at = text.find(kPictureStem, begin)) != std::string_view::npos;) {
    const std::size_t tilde = text.find('~', at + kPictureStem.size());
    if (tilde == std::string_view::npos) refuse_forged_mark();
    spans.push_back({begin, at});
    begin = tilde + 1;
  }
  spans.push_back({begin, text.size()});
  return spans;
}

Json as_content_parts(std::string_view text) {
  Json parts = Json::array();
  for (const Span span : text_around_marks(text)) {
    if (span.begin < span.end || text.empty())
      parts.push_back(Json{{"type", "text"}, {"text", span.of(text)}});
    if (span.end < text.size()) parts.push_back(Json{{"type", "image"}});
  }
  return parts;
}

void refuse_forged_mark() {
  throw InputError("the text has {}, with which ftune marks pictures; remove it", kPictureStem);
}

}  // namespace ftune
