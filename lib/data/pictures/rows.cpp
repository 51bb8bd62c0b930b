#include "data/pictures/rows.hpp"

#include <algorithm>
#include <system_error>
#include <utility>
#include <variant>

#include <fmt/ranges.h>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "data/pictures/column.hpp"
#include "data/pictures/marks.hpp"
#include "data/pictures/reading.hpp"
#include "data/pictures/values.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

bool can_show_pictures(const Json& message) {
  return message["role"] == "user" || message["role"] == "tool";
}

bool shows_picture(const Json& message) { return has_picture_mark(content_of(message)); }

// As in TRL.
void put_before_first_question(const std::vector<std::string>& marks, Json& messages) {
  for (Json& message : messages) {
    if (message["role"] != "user") continue;
    message["content"] = fmt::format("{}{}", fmt::join(marks, ""), content_of(message));
    return;
  }
  throw InputError("the row has pictures, and no user's turn to show them in; add one");
}

// As a table's cell does. A file's name may begin with a bracket too.
bool spells_list(const Json& value) {
  const std::string_view text = value.is_string() ? trim(value.get_ref<const std::string&>()) : "";
  return text.starts_with('[') && text.ends_with(']');
}

bool takes_pictures(const PictureTokens& tokens) {
  try {
    tokens.processor();
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// Whether `layout` leaves the column out, or makes it the prompt's text.
bool is_unseen(const std::string& key, Json& row, const RowLayout& layout) {
  const Columns columns(row, layout.columns);
  if (is_unused(key, layout.columns) || key == columns.key("chosen") ||
      key == columns.key("rejected"))
    return false;
  std::vector<std::string> keys = unread_keys(row, layout);
  if (layout.columns.contains("prompt")) keys.push_back(layout.columns.at("prompt"));
  if (layout.prompt_pattern)
    std::ranges::copy(keys_in_pattern(*layout.prompt_pattern), std::back_inserter(keys));
  return std::ranges::any_of(
      keys, [&](const std::string& one) { return find_loosely(row, one) == &row.at(key); });
}

void make_parts_bare(Json& value) {
  if (is_picture_part(value)) {
    value = Json{{"type", "image"}};
  } else if (value.is_structured()) {
    for (Json& item : value) make_parts_bare(item);
  }
}

}  // namespace

RowPictures::RowPictures(Json& row, const DatasetRecipe& recipe, const Path& data_file,
                         const PictureTokens& tokens)
    : data_file_(&data_file), tokens_(&tokens), column_(find_picture_column(row, recipe)) {
  if (!column_) return;
  const std::string key = *column_;
  Json& value = row[key];
  if (is_blank(value)) return;
  if (spells_list(value)) unquote(value, key);
  is_list_ = value.is_array();
  if (!is_list_) listed_.push_back(read(value, key));
  for (std::size_t i = 0; is_list_ && i < value.size(); ++i)
    listed_.push_back(read(value[i], fmt::format("{}[{}]", key, i)));
  value = fmt::to_string(fmt::join(listed_, ""));
}

void RowPictures::check_other_columns(Json& row, const RowLayout& layout) const {
  for (const auto& item : row.items()) {
    const std::string& key = item.key();
    const std::optional<SeemingPicture> other = seeming_picture(item.value());
    if (!other || !is_unseen(key, row, layout)) continue;
    const bool has_own = !listed_.empty() || holds_picture_part(row);
    if (!other->path.empty() && !is_meant_as_picture(other->path, key, has_own)) continue;
    if (!takes_pictures(*tokens_)) return;
    throw InputError(
        "the row has a picture in {0}, which the model would not see. {1}. If it is none to show, "
        "set `columns: {{unused: {0}}}`",
        show(key),
        has_own ? std::string("List all of the row's pictures in one column")
                : fmt::format("Set `columns: {{images: {}}}`, or rename it to images", show(key)));
  }
}

void RowPictures::place(Content& content) {
  auto* chat = std::get_if<Chat>(&content);
  if (chat == nullptr) {
    if (listed_.empty()) return;
    const std::string key = column_.value_or("");
    throw InputError(
        "the row has a picture, which needs a prompt and a chat template. For captions, set "
        "`columns: {{{1}prompt: {0}, completion: text}}`; for the text alone, `columns: {{unused: "
        "{0}}}`",
        key, key == "image" || key == "images" ? "" : fmt::format("images: {}, ", key));
  }
  Json& messages = chat->conversation.messages;
  for (const Json& message : messages) check_other_keys(message);
  if (!column_ && std::ranges::none_of(messages, shows_picture)) return;

  const auto is_listed_in = [&](const Json& message) {
    return !listed_.empty() && content_of(message).find(listed_.front()) != std::string_view::npos;
  };
  const bool is_placed = std::ranges::any_of(messages, is_listed_in);  // By a prompt pattern.
  std::size_t places = fill_parts(messages);
  // Beside parts that have their own pictures, an empty column asks for no more.
  const bool may_have_tags = listed_.empty() ? pictures_.empty() : !is_placed;
  if (places == 0 && may_have_tags) places = fill_tags(messages);
  if (places > 0 && places != listed_.size()) {
    throw InputError("the row has {} for a picture, and lists {}; make them agree",
                     count_of(static_cast<std::int64_t>(places), "place"),
                     count_of(std::ssize(listed_), "picture"));
  }
  if (places == 0 && !is_placed && !listed_.empty()) put_before_first_question(listed_, messages);
  for (const Json& message : messages) {
    if (can_show_pictures(message) || !shows_picture(message)) continue;
    throw InputError("{} has a picture; move it to a user's turn",
                     is_reply(message) ? "a reply" : "the system message");
  }
}

void RowPictures::complete(std::vector<Picture>& found) const {
  for (Picture& picture : found) {
    const auto own = std::ranges::find(pictures_, picture.digest, &Picture::digest);
    if (own == pictures_.end() || own->size != picture.size) refuse_forged_mark();
    picture.name = own->name;
    picture.path = own->path;
    picture.offset = own->offset;
    picture.byte_count = own->byte_count;
  }
}

void RowPictures::name_in(Json& row) const {
  if (pictures_.empty()) return;
  make_parts_bare(row);
  Json names = Json::array();
  for (const Picture& picture : pictures_)
    names.push_back(picture.is_inline() ? Json() : Json(picture.name));
  row[column_.value_or("images")] = is_list_ || names.size() > 1 ? names : names.front();
}

// No recipe can call a message's key unused, so a name counts only if there is such a file.
void RowPictures::check_other_keys(const Json& message) const {
  for (const auto& item : message.items()) {
    if (item.key() == "content") continue;
    const std::optional<SeemingPicture> other = seeming_picture(item.value());
    if (!other) continue;
    std::error_code ignored;
    const bool is_one =
        other->path.empty() || is_regular_file(data_file_->parent_path() / other->path, ignored);
    if (is_one && takes_pictures(*tokens_)) {
      throw InputError(
          "a message has a picture in {}, which the model would not see. Make it a part of the "
          "message's content",
          show(item.key()));
    }
  }
}

bool RowPictures::is_meant_as_picture(const std::string& path, const std::string& key,
                                      bool has_own) const {
  const Path file = data_file_->parent_path() / path;
  std::error_code ignored;
  if (is_regular_file(file, ignored)) {
    return std::ranges::none_of(
        pictures_, [&](const Picture& own) { return equivalent(file, Path(own.path), ignored); });
  }
  // The Hub's folders of pictures name their columns so, and their files aren't downloaded yet.
  if (has_own) return key.ends_with("_file_name");
  return key.ends_with("file_name") || path.find(' ') == std::string::npos;
}

std::string RowPictures::read(const Json& value, const std::string& place) {
  return mark_of(
      pictures_.emplace_back(read_picture(value, place, *data_file_, tokens_->processor())));
}

std::size_t RowPictures::fill_parts(Json& messages) {
  std::size_t places = 0;
  const auto fill_part = [&](const Json& part) {
    if (key_of_source(part) == nullptr) return listed_mark(places++);
    const std::string text = part.dump();
    if (!marks_by_part_.contains(text))
      marks_by_part_[text] = read(part, fmt::format("#{}", pictures_.size() + 1));
    return marks_by_part_.at(text);
  };
  for (Json& message : messages) {
    if (shows_picture(message)) message["content"] = replace_parts(content_of(message), fill_part);
  }
  return places;
}

std::size_t RowPictures::fill_tags(Json& messages) const {
  std::size_t places = 0;
  for (Json& message : messages) {
    if (!can_show_pictures(message)) continue;
    const std::string_view text = content_of(message);
    std::string filled;
    std::size_t copied = 0;
    for (std::size_t at = 0; (at = text.find(kImageTag, copied)) != std::string_view::npos;
         copied = at + kImageTag.size())
      filled.append(text.substr(copied, at - copied)).append(listed_mark(places++));
    message["content"] = filled.append(text.substr(copied));
  }
  return places;
}

// The caller refuses a place too many, once it has counted them all.
std::string RowPictures::listed_mark(std::size_t index) const {
  return index < listed_.size() ? listed_[index] : "";
}

}  // namespace ftune
