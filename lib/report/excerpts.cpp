#include "report/excerpts.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "support/strings.hpp"

namespace ftune {
namespace {

bool is_picture(const Json& part) { return part.contains("type") && part["type"] == "image"; }

std::string content_text(const Json& content) {
  if (!content.is_array()) return text_of(content);
  std::string text;
  for (const Json& part : content) {
    text += is_picture(part) ? "[picture]" : text_of(part.contains("text") ? part["text"] : part);
  }
  return text;
}

}  // namespace

// Keeps both ends, since an answer comes last.
std::string shortened(std::string text) {
  constexpr std::size_t kLongestText = 3000;  // In bytes.
  if (text.size() > kLongestText) {
    const auto character_at = [&](std::size_t offset) {
      while ((static_cast<unsigned char>(text[offset]) & 0xc0U) == 0x80) --offset;
      return offset;
    };
    const std::size_t from = character_at(kLongestText / 2);
    const std::size_t size = character_at(text.size() - kLongestText / 2) - from;
    text.replace(from, size, fmt::format("\n[{} bytes left out]\n", human_count(size)));
  }
  return printable(text);
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string prompt_text(const Json& prompt) {
  if (!prompt.is_array()) return text_of(prompt);
  std::string text;
  for (const Json& message : prompt) {
    if (!text.empty()) text += "\n\n";
    text += message.contains("role") && message.contains("content")
                ? text_of(message["role"]) + ": " + content_text(message["content"])
                : message.dump();
  }
  return text;
}

Json thumbnails_in(const Json& line) {
  Json thumbnails = Json::array();
  for (const Json& url : line.value("pictures", Json::array())) {
    if (text_of(url).starts_with("data:image/jpeg;base64,")) thumbnails.push_back(url);
  }
  return thumbnails;
}

bool lacks_thumbnails(const Json& line) {
  const auto has_picture = [](const Json& message) {
    return message.contains("content") && std::ranges::any_of(message["content"], is_picture);
  };
  return !line.contains("pictures") && std::ranges::any_of(line["prompt"], has_picture);
}

}  // namespace ftune
