// Finds the assistant's last turn in what a chat template wrote. docs/chat-templates.md has the
// rules.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "text/jinja/evaluator.hpp"
#include "text/jinja/value.hpp"
#include "text/span.hpp"

namespace ftune {

// Runs the template on some messages, with everything else as it was for the whole conversation.
using RenderMessages =
    std::function<jinja::Output(const jinja::List& messages, bool add_generation_prompt)>;

struct LastReply {
  Span turn;
  std::optional<std::string> prompt;  // For the messages before it, if a reply is due after them.
};

// `whole` is `render(messages, false)`. Throws a jinja::Fault rather than guess.
LastReply find_last_reply(const jinja::List& messages, const jinja::Output& whole,
                          const RenderMessages& render);

}  // namespace ftune
