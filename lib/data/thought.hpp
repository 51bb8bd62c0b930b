// Reasoning as it stands in text, between tags such as <think> and </think>.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "support/json.hpp"
#include "text/span.hpp"

namespace ftune {

struct ThoughtTags {
  std::string_view opening;
  std::string_view closing;
  // The two with the line ends that their models write around them.
  std::string_view start;
  std::string_view end;
};

inline constexpr auto thought_tags = std::to_array<ThoughtTags>({
    {"<think>", "</think>", "<think>\n", "\n</think>\n\n"},
    {"[THINK]", "[/THINK]", "[THINK]", "[/THINK]"},
    {"<seed:think>", "</seed:think>", "<seed:think>", "</seed:think>"},
    {"<|channel>thought", "<channel|>", "<|channel>thought\n", "\n<channel|>"},
});

// The reasoning that a reply's content starts with.
struct Thought {
  const ThoughtTags* tags;
  bool is_opened;  // Models whose prompt opens the thought write only its end.
  Span reasoning;  // Without the blanks around it.
  std::size_t answer_begin;
};

// For a message from `read_messages`, as are the next two.
std::optional<Thought> find_thought(const Json& message);
// From its field or its content, trimmed.
std::string reasoning_of(const Json& message);
void remove_reasoning(Json& message);

// The tags of a thought that `content` starts and doesn't end, or null.
const ThoughtTags* unfinished_thought(std::string_view content);

// The tags of a thought that `prompt` ends by opening, or null.
const ThoughtTags* opened_thought(std::string_view prompt);
bool ends_with_thought(std::string_view prompt);

// The size of the empty thought that `turn` starts with, or starts by closing; else 0.
std::size_t empty_thought_size(std::string_view turn);

}  // namespace ftune
