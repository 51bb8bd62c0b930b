#include "data/thought.hpp"

#include <algorithm>

#include "data/messages.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;

std::size_t skip(std::string_view text, std::size_t from, std::string_view blanks = " \t\r\n") {
  return std::min(text.find_first_not_of(blanks, from), text.size());
}

// Where the text goes on after any blanks, and after the opening tag if that comes next.
std::size_t skip_opening(std::string_view text, const ThoughtTags& tags) {
  const std::size_t start = skip(text, 0);
  return text.substr(start).starts_with(tags.opening) ? skip(text, start + tags.opening.size())
                                                      : start;
}

// As in "Write </think> to close it".
bool is_in_a_sentence(std::string_view text, Span tag) {
  return tag.begin > 0 && std::string_view(" `'\"(").find(text[tag.begin - 1]) != nowhere &&
         !text.substr(tag.end).starts_with('\n');
}

template <typename Test>
const ThoughtTags* find_tags(const Test& test) {
  const auto* found = std::ranges::find_if(thought_tags, test);
  return found == thought_tags.end() ? nullptr : found;
}

}  // namespace

std::optional<Thought> find_thought(const Json& message) {
  if (!is_reply(message) || message.contains("reasoning_content")) return std::nullopt;
  const std::string_view content = content_of(message);
  for (const ThoughtTags& tags : thought_tags) {
    const std::size_t end = content.find(tags.closing);
    if (end == nowhere) continue;
    const std::size_t begin = skip_opening(content, tags);
    const std::string_view reasoning = trim(content.substr(begin, end - begin));
    if (reasoning.find(tags.opening) != nowhere) continue;  // The reply only speaks of the tags.
    const bool is_opened = begin > skip(content, 0);
    if (!is_opened && is_in_a_sentence(content, {end, end + tags.closing.size()})) continue;
    return Thought{.tags = &tags,
                   .is_opened = is_opened,
                   .reasoning = {begin, begin + reasoning.size()},
                   .answer_begin = skip(content, end + tags.closing.size(), "\n")};
  }
  return std::nullopt;
}

std::string reasoning_of(const Json& message) {
  if (message.contains("reasoning_content")) {
    return std::string(trim(message["reasoning_content"].get_ref<const std::string&>()));
  }
  const std::optional<Thought> thought = find_thought(message);
  return thought ? std::string(thought->reasoning.of(content_of(message))) : "";
}

void remove_reasoning(Json& message) {
  if (const std::optional<Thought> thought = find_thought(message)) {
    message["content"].get_ref<std::string&>().erase(0, thought->answer_begin);
  }
  message.erase("reasoning_content");
}

const ThoughtTags* unfinished_thought(std::string_view content) {
  return find_tags([&](const ThoughtTags& tags) {
    return trim(content).starts_with(tags.opening) && content.find(tags.closing) == nowhere;
  });
}

const ThoughtTags* opened_thought(std::string_view prompt) {
  return find_tags([&](const ThoughtTags& tags) { return trim(prompt).ends_with(tags.opening); });
}

bool ends_with_thought(std::string_view prompt) {
  return std::ranges::any_of(
      thought_tags, [&](const ThoughtTags& tags) { return trim(prompt).ends_with(tags.closing); });
}

std::size_t empty_thought_size(std::string_view turn) {
  for (const ThoughtTags& tags : thought_tags) {
    const std::size_t end = skip_opening(turn, tags);
    if (turn.substr(end).starts_with(tags.closing)) {
      return skip(turn, end + tags.closing.size(), "\n");
    }
  }
  return 0;
}

}  // namespace ftune
