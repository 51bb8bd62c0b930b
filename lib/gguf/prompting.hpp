// How a result words its prompts, as one Jinja template that needs nothing from its caller.
#pragma once

#include <ctime>
#include <optional>
#include <string>
#include <vector>

#include "recipe/result_settings.hpp"
#include "support/files.hpp"
#include "text/chat_template.hpp"
#include "text/tokenizer.hpp"

namespace ftune::gguf {

struct Prompting {
  // `own_template` is in place of the one in `text_folder`, and has no defaults.
  Prompting(const Path& text_folder, const Tokenizer& tokenizer,
            const std::optional<std::string>& own_template, const ResultSettings& settings);

  // The prompt for the next reply, after messages with these roles and contents.
  std::string render(const std::vector<std::pair<std::string, std::string>>& messages) const;

  // It has the system prompt, the template's arguments and the prompt pattern. For a model that was
  // trained on plain text, it writes the messages one after another.
  ChatTemplate chat_template;
  // One prompt, and the ids that `ftune generate` makes of it.
  std::string sample;
  Encoding sample_encoding;
  bool starts_with_bos = false;
};

}  // namespace ftune::gguf
