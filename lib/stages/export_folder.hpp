#pragma once

#include <optional>
#include <string>

#include "model/model.hpp"
#include "stages/model_source.hpp"
#include "support/files.hpp"

namespace ftune {

// Writes a PEFT adapter if the model has one, or else a Hugging Face model, with the tokenizer and
// with `chat_template`: the one that it was trained on. The folder appears whole or not at all.
void write_export(const Path& folder, const Model& model, const ModelSource& source,
                  const std::optional<std::string>& chat_template);

}  // namespace ftune
