// A GGUF file can't say how text is cut into words. It can only name one of the ways that llama.cpp
// has built in.
#pragma once

#include <optional>
#include <string>

#include "text/tokenizer/definition.hpp"

namespace ftune::gguf {

// The name of the one that a byte-level tokenizer has; nothing for one in SentencePiece's style.
// Throws InputError for any other tokenizer.
std::optional<std::string> pre_tokenizer_name(const tokenization::Definition& definition);

}  // namespace ftune::gguf
