#include "data/pictures/marks.hpp"

#include <charconv>

#include "data/messages.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

// A mark is the stem, the digest, the height, the width and a tilde.
constexpr std::string_view kPictureStem = "~73915408~";
constexpr std::size_t kDigestSize = 64;
constexpr std::size_t kSideSize = 8;
constexpr std::size_t kMarkSize = kPictureStem.size() + kDigestSize + 2 * kSideSize + 1;

Picture read_mark(std::string_view mark) {
  mark.remove_prefix(kPictureStem.size());
  const auto side = [&](std::size_t at) {
    std::int32_t value = 0;
    std::from_chars(mark.data() + at, mark.data() + at + kSideSize, value);
    if (value < 1) throw InputError("the text has {}, which is reserved; remove it", kPictureStem);
    return value;
  };
  return {.digest = std::string(mark.substr(0, kDigestSize)),
          .size = {side(kDigestSize), side(kDigestSize + kSideSize)}};
}

}  // namespace

std::string mark_of(const Picture& picture) {
  return fmt::format("{0}{1}{2:0{4}}{3:0{4}}~", kPictureStem, picture.digest, picture.size.height,
                     picture.size.width, kSideSize);
}

bool has_picture_mark(std::string_view text) { return text_around_marks(text).size() > 1; }

std::vector<Picture> marked_pictures(const Json& messages) {
  std::vector<Picture> pictures;
  for (const Json& message : messages) {
    const std::string_view text = content_of(message);
    for (const Span before : text_around_marks(text)) {
      if (before.end < text.size()) pictures.push_back(read_mark(text.substr(before.end)));
    }
  }
  return pictures;
}

std::vector<Span> text_around_marks(std::string_view text) {
  std::vector<Span> spans;
  std::size_t begin = 0;
  for (std::size_t at = text.find(kPictureStem); at < text.size() && text.size() - at >= kMarkSize;
       at = text.find(kPictureStem, begin)) {
    spans.push_back({begin, at});
    begin = at + kMarkSize;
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

}  // namespace ftune
