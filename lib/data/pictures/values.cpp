#include "data/pictures/values.hpp"

#include <algorithm>
#include <array>

#include "data/json_text.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

std::optional<SeemingPicture> seeming_picture_in_text(std::string_view text) {
  if (text.starts_with("data:image/") || is_bare_base64(text)) return SeemingPicture();
  if (text.ends_with(']')) text = trim(text, "[]\"' ");  // A list, as a table's cell spells it.
  if (!has_picture_ending(text)) return std::nullopt;
  if (constexpr std::string_view scheme = "file://"; text.starts_with(scheme))
    text.remove_prefix(scheme.size());
  if (text.find("://") != std::string_view::npos || text.find('\n') != std::string_view::npos)
    return std::nullopt;
  return SeemingPicture{std::string(text)};
}

}  // namespace

// A table gives each part the keys of all the others, as nulls. Beside Parquet's bytes, a path only
// says where they once came from.
const char* key_of_source(const Json& value) {
  for (const char* key : {"base64", "bytes", "image", "image_url", "url", "path"}) {
    if (value.contains(key) && !is_blank(value[key])) return key;
  }
  return nullptr;
}

bool is_bare_base64(std::string_view text) {
  return (text.starts_with("/9j/") || text.starts_with("iVBORw0KGg") ||
          (text.starts_with("UklGR") && text.size() > 16 && text.substr(11, 5) == "XRUJQ")) &&
         text.find('.') == std::string_view::npos;
}

std::optional<SeemingPicture> seeming_picture(const Json& value) {
  if (value.is_string()) return seeming_picture_in_text(trim(value.get_ref<const std::string&>()));
  // ftune-parquet says so of bytes that it leaves out.
  if (value.contains("binary") && value.contains("picture")) return SeemingPicture();
  if (const char* key = key_of_source(value)) return seeming_picture(value[key]);
  if (!value.is_array()) return std::nullopt;
  std::optional<SeemingPicture> first;
  for (const Json& item : value) {
    if (item.is_null()) continue;
    const std::optional<SeemingPicture> one = seeming_picture(item);
    if (!one) return std::nullopt;
    if (!first) first = one;
  }
  return first;
}

bool has_picture_ending(std::string_view name) {
  constexpr std::size_t longest = 5;
  const std::string end = lower_case(name.substr(name.size() - std::min(name.size(), longest)));
  return std::ranges::any_of(
      std::array{".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"},
      [&](const char* ending) { return end.ends_with(ending); });
}

}  // namespace ftune
