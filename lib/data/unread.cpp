#include "data/unread.hpp"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>
#include <vector>

#include "data/json_text.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

bool has_word(std::string_view key, Words wanted) {
  return std::ranges::any_of(words_of(key),
                             [&](const std::string& word) { return is_among(word, wanted); });
}

// Whether it is a flag, a number or a list, also as a table's cell spells one.
bool could_be_mask(const Json& value) {
  if (!value.is_string() || as_flag(value)) return true;
  const std::string_view text = trim(value.get_ref<const std::string&>());
  return text.starts_with('[') || text.find_first_not_of("+-.0123456789") == std::string_view::npos;
}

bool looks_like_mask(std::string_view key, const Json& value) {
  const auto is_one = [](const Json& item) { return as_flag(item) == true; };
  if (value.is_array() && std::ranges::all_of(value, is_one)) return false;
  if (has_word(key, {"id"}) || (has_word(key, {"idx", "index"}) && !value.is_array())) return false;
  if (has_word(key, {"mask", "masks"})) return true;  // NeMo's names the roles that are not learnt.
  if (has_word(key, {"loss"}) || lower_case(key).starts_with("train_on")) return !is_one(value);
  if (!could_be_mask(value)) return false;
  if (has_word(key, {"masked", "ignore", "seqlens"})) return true;
  return has_word(key, {"weight", "weights", "train", "trainable", "supervise", "supervised"}) &&
         !is_one(value);
}

bool is_bad_verdict(std::string_view key, const Json& value) {
  if (!is_among(lower_case(trim(key)),
                {"label", "labels", "kto_tag", "kto_label", "is_good", "is_correct"}))
    return false;
  const auto is_bad = [](const Json& one) {
    const std::string text = lower_case(one.is_string() ? one.get<std::string>() : one.dump());
    return as_flag(one) == false || is_among(text, {"-1", "bad", "rejected", "undesirable"});
  };
  return std::ranges::any_of(value, is_bad);  // A value that is no list is its own one item.
}

// A table has few columns by accident, so there any that isn't known as a note counts.
bool is_label(std::string_view key, bool is_table) {
  if (has_word(key, {"label", "labels"})) return true;
  return !names_metadata(key) && (is_table || names_label(key));
}

// As a `context` is, in the `prompt` that was made from it.
bool is_part_of_another(const Json& row, const std::string& key) {
  if (!row[key].is_string()) return false;
  const auto spelled = [](const Json& value) {
    return value.dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  const std::string quoted = spelled(trim(row[key].get_ref<const std::string&>()));
  const std::string text = quoted.substr(1, quoted.size() - 2);
  return std::ranges::any_of(row.get_ref<const Json::object_t&>(), [&](const auto& other) {
    return other.first != key && spelled(other.second).find(text) != std::string::npos;
  });
}

// How to have a column read that belongs to the conversation; empty for any other.
std::string way_to_read(const std::string& key, const RowLayout& layout, bool is_stated) {
  const std::string name = lower_case(trim(key));
  if (is_among(name, {"system_prompt", "system_message"}) && format_reads(layout.format, "system"))
    return fmt::format("set `columns: {{system: {}}}`", show(key));
  if (is_stated || layout.prompt_pattern) return "";
  if (name == "documents") return "put it into chat_template_kwargs";
  if (!is_single_turn(layout.format)) return "";
  if (is_among(name, {"input", "context", "passage"})) return "name it in a prompt_pattern";
  return is_among(name, {"reasoning", "reasoning_content", "thinking", "tools"})
             ? "write the row as messages"
             : "";
}

[[noreturn]] void refuse_column(const std::string& key, std::string_view problem) {
  throw InputError(
      "the row has {0}, {1}. If the column has no bearing, set `columns: {{unused: {0}}}`",
      show(key), problem);
}

std::vector<std::string> filled_unread_keys(Json& row, const RowLayout& layout) {
  std::vector<std::string> keys = unread_keys(row, layout);
  std::erase_if(keys, [&](const std::string& key) { return is_blank(row[key]); });
  return keys;
}

void refuse_media(const std::string& key) {
  if (!names_media(key)) return;
  refuse_column(key, has_word(key, {"video", "videos", "audio", "audios"})
                         ? "and ftune trains on no video or audio"
                         : fmt::format("which would be left out. If it holds the row's pictures, "
                                       "set `columns: {{images: {}}}`",
                                       show(key)));
}

}  // namespace

bool names_media(std::string_view name) {
  std::vector<std::string> words = words_of(name);
  std::erase_if(words, [](const std::string& word) {
    return is_among(word, {"input", "decoded", "url", "urls", "path", "paths", "file", "files",
                           "bytes", "base", "data", "values"});
  });
  return words.size() == 1 &&
         is_among(words.front(), {"image", "images", "img", "picture", "pictures", "photo",
                                  "photos", "pixel", "video", "videos", "audio", "audios"});
}

bool names_metadata(std::string_view key) {
  return has_word(
      key, {"id",    "idx",     "index",     "unnamed", "url",      "source", "title",    "author",
            "date",  "time",    "timestamp", "lang",    "language", "meta",   "metadata", "note",
            "notes", "comment", "file",      "path",    "license",  "length", "count"});
}

bool names_label(std::string_view key) {
  return has_word(key, {"target", "class", "category", "sentiment", "intent", "emotion", "spam",
                        "toxic", "rating", "stars", "answer", "response", "reply", "completion",
                        "output", "summary", "translation"});
}

void check_unread_in_prompt(Json& row, const RowLayout& layout) {
  for (const std::string& key : filled_unread_keys(row, layout)) refuse_media(key);
}

void check_unread(Json& row, const RowLayout& layout, const DatasetRecipe& recipe, bool is_table) {
  // Whoever names the format, or says what becomes of either reply, has said what to learn.
  const bool is_stated = recipe.format != DatasetFormat::automatic;
  const bool knows_preference = std::ranges::any_of(layout.columns, [](const auto& column) {
    return has_word(column.second, {"chosen", "rejected"});
  });
  const bool names_columns =
      recipe.columns.contains("prompt") || recipe.columns.contains("completion");
  // Then `label` is the number of the class whose name is learnt.
  const bool learns_label = has_word(Columns(row, layout.columns).key("completion"), {"label"});
  const bool is_text = layout.format == DatasetFormat::text;
  const bool has_no_reply = is_text || (layout.format == DatasetFormat::tokens &&
                                        !Columns(row, layout.columns).has("labels"));
  for (const std::string& key : filled_unread_keys(row, layout)) {
    refuse_media(key);
    // The model wrote its reply without that column, which so says nothing of it.
    if (layout.generated && layout.generated->come_after(key, row)) continue;
    if (looks_like_mask(key, row[key])) {
      refuse_column(key,
                    "which looks like a mask that ftune can't apply. Give replies `weight: 0`, or "
                    "token rows `labels`");
    }
    if (!is_stated && !knows_preference && has_word(key, {"rejected"}))
      refuse_column(key, advice_on_preference(row));
    if (has_no_reply && !is_stated &&
        (is_text ? is_label(key, is_table) : has_word(key, {"label"}))) {
      refuse_column(key,
                    fmt::format("which would be left out. To learn it, set `columns: {{prompt: "
                                "text, completion: {}}}`",
                                show(key)));
    }
    if (has_no_reply) continue;
    if (!learns_label && is_bad_verdict(key, row[key])) {
      refuse_column(key,
                    "which may mark its reply as bad, and SFT would teach it. If it does, "
                    "`bad_rows: skip` leaves such rows out, and `ftune kto` learns from them "
                    "(other commands take --kto)");
    }
    if (const std::string way = way_to_read(key, layout, is_stated || names_columns);
        !way.empty() && !is_part_of_another(row, key))
      refuse_column(key, "which would be left out. To train with it, " + way);
  }
}

}  // namespace ftune
