// Beside pictures, text that spells one of their tokens must stay text. A seam is put into each
// such spelling. It passes through the chat template, and the tokenizer then takes its two sides
// apart.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "text/chat_template.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

void add_seams(Conversation& conversation, std::span<const std::string> tokens);

// Adds no special tokens. A seam's bytes belong to no token.
Encoding encode_between_seams(std::string_view text, const Tokenizer& tokenizer);

}  // namespace ftune
