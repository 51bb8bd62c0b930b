#include "data/pictures/rows.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <variant>

#include "data/json_text.hpp"
#include "data/layout.hpp"
#include "data/pictures/marks.hpp"
#include "data/pictures/reading.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::string_view kImageTag = "<image>";

Json* content_in(Json& message) {
  if (!message.is_object()) return nullptr;
  Json* content = find_loosely(message, "content");
  return content != nullptr ? content : find_loosely(message, "value");
}

bool is_picture_part(const Json& part) {
  if (!part.contains("type")) return false;
  const Json& type = part.at("type");
  return type == "image" || type == "image_url" || type == "input_image";
}

// A table gives each part the keys of all the others, as nulls.
bool holds_picture(const Json& part) {
  return std::ranges::any_of(
      std::array{"bytes", "image", "image_url", "url", "path"},
      [&](const char* key) { return part.contains(key) && !is_blank(part[key]); });
}

// A column that is text, or the content of its first message from the user.
Json* first_question(Json& column) {
  if (column.is_string()) return &column;
  if (!column.is_array()) return nullptr;
  for (Json& message : column) {
    if (!message.is_object()) continue;
    const Json role = message.value("role", message.value("from", Json()));
    if (role == "user" || role == "human") return content_in(message);
  }
  return nullptr;
}

// As in TRL, pictures that nothing places go before the first question.
void put_first(const std::string& marks, Json& row, const ColumnNames& names) {
  const Columns columns(row, names);
  bool is_placed = false;
  for (const std::string name :
       {"messages", "conversations", "prompt", "instruction", "question", "chosen", "rejected"}) {
    const bool may_be_reply = name == "chosen" || name == "rejected";
    if (!columns.has(name) || (may_be_reply && !columns[name].is_array())) continue;
    Json* content = first_question(columns[name]);
    if (content == nullptr || !(content->is_string() || content->is_array())) continue;
    if (content->is_string()) {
      content->get_ref<std::string&>().insert(0, marks);
    } else {
      content->insert(content->begin(), Json(marks));
    }
    is_placed = true;
  }
  if (!is_placed) throw InputError("the row has pictures and no question; write <image> in one");
}

}  // namespace

// Marks the pictures in one column. Each column counts the listed ones from the first, since a
// pair's two conversations both show them all.
class RowPictures::Marker {
 public:
  Marker(RowPictures& pictures, const Path& data_file)
      : pictures_(pictures), data_file_(data_file) {}

  // Returns how many places it has for listed pictures.
  std::size_t mark(Json& column, const std::string& key) {
    mark_text(column);
    for (std::size_t i = 0; column.is_array() && i < column.size(); ++i) {
      Json* content = content_in(column[i]);
      if (content == nullptr) continue;
      mark_text(*content);
      for (std::size_t j = 0; content->is_array() && j < content->size(); ++j)
        mark_part((*content)[j], fmt::format("{}[{}].content[{}]", key, i, j));
    }
    return places_;
  }

 private:
  std::string next_listed() {
    const std::size_t index = places_++;
    return index < pictures_.listed_.size() ? mark_of(pictures_.listed_[index]) : "";
  }

  // In a row that lists no pictures, the tag is only text.
  void mark_text(Json& value) {
    if (!value.is_string() || pictures_.listed_.empty()) return;
    auto& text = value.get_ref<std::string&>();
    for (std::size_t at = 0; (at = text.find(kImageTag, at)) != std::string::npos;)
      text.replace(at, kImageTag.size(), next_listed());
  }

  void mark_part(Json& part, const std::string& place) {
    if (!is_picture_part(part)) return mark_text(part.contains("text") ? part["text"] : part);
    std::string text;
    if (holds_picture(part)) {
      const Picture picture = read_picture(part, place, data_file_);
      pictures_.by_digest_.try_emplace(picture.digest, picture);
      text = mark_of(picture);
    } else {
      text = next_listed();
    }
    part = Json{{"type", "text"}, {"text", text}};
  }

  RowPictures& pictures_;
  const Path& data_file_;
  std::size_t places_ = 0;
};

bool is_picture_column(std::string_view key) {
  const std::string name = lower_case(trim(key));
  return name == "images" || name == "image";
}

RowPictures::RowPictures(Json& row, const ColumnNames& columns, const Path& data_file) {
  std::vector<std::string> keys;
  for (const auto& item : row.items()) {
    if (!is_unused(item.key(), columns) && !is_blank(item.value())) keys.push_back(item.key());
  }
  const auto list = [&](const Json& value, const std::string& place) {
    listed_.push_back(read_picture(value, place, data_file));
    by_digest_.try_emplace(listed_.back().digest, listed_.back());
  };
  for (const std::string& key : keys) {
    if (!is_picture_column(key)) continue;
    if (!listed_.empty()) throw InputError("the row has both image and images; keep one");
    Json column = std::move(row[key]);
    row.erase(key);
    if (column.is_string() && column.get_ref<const std::string&>().starts_with('['))
      unquote(column, key);
    if (!column.is_array()) list(column, key);
    for (std::size_t i = 0; column.is_array() && i < column.size(); ++i)
      list(column[i], fmt::format("{}[{}]", key, i));
  }

  bool is_placed = listed_.empty();
  for (const std::string& key : keys) {
    if (is_picture_column(key)) continue;
    const std::size_t places = Marker(*this, data_file).mark(row[key], key);
    if (places == 0) continue;
    if (places != listed_.size()) {
      throw InputError("{} has {} for pictures, and the row's images has {}; make them agree", key,
                       count_of(static_cast<std::int64_t>(places), "place"), listed_.size());
    }
    is_placed = true;
  }
  if (is_placed) return;
  std::string marks;
  for (const Picture& picture : listed_) marks += mark_of(picture);
  put_first(marks, row, columns);
}

void RowPictures::check_shown(const Content& content) const {
  if (by_digest_.empty()) return;
  const auto* chat = std::get_if<Chat>(&content);
  if (chat == nullptr)
    throw InputError("pictures need a chat template, and this row goes through none");
  const std::vector<Picture> shown = marked_pictures(chat->conversation.messages);
  for (const Picture& picture : listed_) {
    if (std::ranges::count(shown, picture.digest, &Picture::digest) > 0) continue;
    throw InputError("the picture {} is in no message; write <image> in the prompt",
                     printable(picture.name));
  }
}

void RowPictures::complete(std::vector<Picture>& found) const {
  for (Picture& picture : found) {
    const auto own = by_digest_.find(picture.digest);
    if (own == by_digest_.end() || own->second.size != picture.size)
      throw InputError("the text spells ftune's own mark for a picture; remove it");
    picture.name = own->second.name;
    picture.path = own->second.path;
    picture.bytes = own->second.bytes;
  }
}

}  // namespace ftune
