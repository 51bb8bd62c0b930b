// Ollama ignores a GGUF file's Jinja template, and samples in a way of its own. A Modelfile puts
// both right.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gguf/prompting.hpp"

namespace ftune::gguf {

struct Modelfile {
  std::string gguf_name;
  std::string system_prompt;
  std::string added_start;  // What Ollama puts before every prompt by itself.
  std::vector<std::string> stops;
  std::optional<std::int64_t> context_length;

  // Throws InputError for a file name that a Modelfile can't hold.
  std::string text(const Prompting& prompting) const;
};

}  // namespace ftune::gguf
