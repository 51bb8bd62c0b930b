// Finds the assistant's turns in what a chat template wrote. docs/chat-templates.md has the rules.
#pragma once

#include <functional>
#include <vector>

#include "text/jinja/evaluator.hpp"
#include "text/jinja/value.hpp"
#include "text/span.hpp"

namespace ftune {

// Runs the template on some messages, with everything else as it was for the whole conversation.
using RenderMessages =
    std::function<jinja::Output(const jinja::List& messages, bool add_generation_prompt)>;

// One span of `whole`, which is `render(messages, false)`, for each assistant message. Throws a
// jinja::Fault rather than guess.
std::vector<Span> find_assistant_turns(const jinja::List& messages, const jinja::Output& whole,
                                       const RenderMessages& render);

}  // namespace ftune
