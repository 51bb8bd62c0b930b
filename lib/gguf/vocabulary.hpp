// A tokenizer as llama.cpp's keys describe one.
#pragma once

#include <cstdint>
#include <span>

#include "gguf/prompting.hpp"
#include "model/gguf/metadata.hpp"
#include "support/files.hpp"
#include "text/tokenizer.hpp"

namespace ftune::gguf {

struct Vocabulary {
  Path folder;
  const Tokenizer* tokenizer;  // The folder's.
  std::int64_t size = 0;       // The model's, which may have rows to spare.
  std::span<const TokenId> stop_ids;
  bool is_gemma4 = false;
};

// With the chat template. Throws InputError for a tokenizer that llama.cpp has no equal of.
Metadata tokenizer_keys(const Vocabulary& vocabulary, const Prompting& prompting);

}  // namespace ftune::gguf
