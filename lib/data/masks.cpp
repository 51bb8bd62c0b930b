#include "data/masks.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"
#include "text/utf8.hpp"

namespace ftune {
namespace {

// It looks like a mask, so no row can bring one of its own.
constexpr const char* own_key = "ftune_mask";

// From OpenAI, ms-swift and Axolotl; torchtune's `masked` says the opposite.
constexpr auto flags = std::to_array<std::string_view>(
    {"weight", "loss", "loss_weight", "loss_scale", "train", "training", "masked"});
constexpr auto details = std::to_array<std::string_view>({"train_detail", "training_detail"});

bool looks_like_mask(std::string_view key) {
  for (const std::string& word : words_of(key)) {
    for (const char* stem : {"mask", "loss", "weight", "train", "learn", "supervis", "ignore"}) {
      if (word.starts_with(stem)) return true;
    }
  }
  return false;
}

bool read_flag(const Json& value, const std::string& place) {
  const std::optional<bool> flag = as_flag(value);
  if (!flag) refuse(place, value, "0 or 1");
  return *flag;
}

// Axolotl's ranges count characters and include their ends. What none of them names isn't learnt.
void read_detail(Json& message, Json& detail, const std::string& place) {
  unquote(detail, place);
  if (!detail.is_array()) refuse(place, detail, "a list of ranges");
  const std::string_view content = content_of(message);
  std::vector<std::size_t> starts;
  for (std::size_t at = 0; at < content.size(); at += utf8::at(content, at).size) {
    starts.push_back(at);
  }
  starts.push_back(content.size());

  std::vector<Span> context;
  std::vector<Span> learnt;
  for (std::size_t i = 0; i < detail.size(); ++i) {
    const std::string where = fmt::format("{}[{}]", place, i);
    const auto offset = [&](const char* key) {
      const Json& value = field(detail[i], key, where);
      if (!value.is_number_unsigned() || value.get<std::uint64_t>() >= starts.size()) {
        refuse(where + "." + key, value,
               fmt::format("a place among the content's {} characters", starts.size() - 1));
      }
      return value.get<std::size_t>();
    };
    const std::size_t first = offset("begin_offset");
    const std::size_t last = offset("end_offset");
    if (last < first) throw InputError("{} ends before it begins; mend its offsets", where);
    (read_flag(field(detail[i], "train", where), where + ".train") ? learnt : context)
        .push_back({starts[first], starts[std::min(last + 1, starts.size() - 1)]});
  }
  std::ranges::sort(learnt, {}, &Span::begin);
  std::size_t end = 0;
  for (const Span range : learnt) {
    context.push_back({end, range.begin});
    end = std::max(end, range.end);
  }
  context.push_back({end, content.size()});
  for (const Span range : context) mask(message, "content", range);
}

bool has_unmasked_text(const Json& message) {
  return std::ranges::any_of(std::array{"content", "reasoning_content"}, [&](const char* key) {
    if (!message.contains(key)) return false;
    std::string text = message[key];
    for (const auto [begin, end] : masked_bytes(message, key)) {
      text.replace(begin, end - begin, end - begin, ' ');
    }
    return !trim(text).empty();
  });
}

}  // namespace

bool read_is_learnt(Json& object, const std::string& place) {
  const bool is_message = object.contains("role");
  bool is_learnt = true;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    const bool says_bad = lower_case(key) == "label" && as_flag(value) == false;
    if (!(looks_like_mask(key) || says_bad) || (is_blank(value) && key != own_key)) continue;
    const std::string name = lower_case(trim(key));
    if (std::ranges::count(flags, name) > 0) {
      const bool flag = read_flag(value, fmt::format("{}.{}", place, key));
      is_learnt = is_learnt && flag != (name == "masked");
      // The others have no say outside replies, in their own tools either.
      if (flag && name.starts_with("train") && is_message && !is_reply(object)) {
        throw InputError(
            "{}.{} asks to train on a message that is not a reply. Remove it; `train_on: all` "
            "trains on every token",
            place, key);
      }
    } else if (!is_message || std::ranges::count(details, name) == 0) {
      throw InputError(
          "{} has {}, which looks like a mask that ftune doesn't know. Say `weight: 0` for what "
          "is not to be learnt, and remove it",
          place, show(key));
    }
  }
  return is_learnt;
}

void read_masks(Json& message, const std::string& place) {
  for (const std::string_view key : details) {
    const Json* given = find_loosely(message, key);
    if (given == nullptr || is_blank(*given)) continue;
    Json detail = *given;
    read_detail(message, detail, fmt::format("{}.{}", place, key));
    if (!is_reply(message) && has_unmasked_text(message)) {
      throw InputError("{}.{} asks to train on a message that is not a reply. Remove it", place,
                       key);
    }
  }
  if (has_masked_bytes(message) && !message.contains("tool_calls") && !has_unmasked_text(message)) {
    message["weight"] = 0;
  }
}

bool is_trained_on(const Json& message) {
  return is_reply(message) && (!message.contains("weight") || message["weight"] != 0);
}

bool is_masked_reply(const Json& message) {
  return is_reply(message) && (!is_trained_on(message) || has_masked_bytes(message));
}

void mask(Json& message, const std::string& field, Span bytes) {
  if (bytes.begin < bytes.end) message[own_key][field].push_back({bytes.begin, bytes.end});
}

std::vector<Span> masked_bytes(const Json& message, const std::string& field) {
  std::vector<Span> spans;
  if (!message.contains(own_key) || !message[own_key].contains(field)) return spans;
  for (const Json& span : message[own_key][field]) spans.push_back({span[0], span[1]});
  return spans;
}

bool has_masked_bytes(const Json& message) {
  return !masked_bytes(message, "content").empty() ||
         !masked_bytes(message, "reasoning_content").empty();
}

void set_begun_size(Json& message, std::size_t size) { message[own_key]["begun"] = size; }

std::optional<std::size_t> begun_size(const Json& message) {
  if (!message.contains(own_key) || !message[own_key].contains("begun")) return std::nullopt;
  return message[own_key]["begun"].get<std::size_t>();
}

}  // namespace ftune
