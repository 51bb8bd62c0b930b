// A model as the files that PEFT and transformers load, with its tokenizer and chat template.
#pragma once

#include <optional>
#include <string>

#include "model/model.hpp"
#include "stages/model_source.hpp"
#include "weights/folder.hpp"

namespace ftune {

// An export holds what the model computes with; a checkpoint needs the fp32 masters behind that.
// Adapters are always written from their masters.
enum class Copy : std::uint8_t { values, masters };

// A PEFT adapter if the model has one, or else a Hugging Face model. `chat_template` is the one
// that it was trained on, if that isn't the source's own.
OutputFolder export_files(const Model& model, const ModelSource& source,
                          const std::optional<std::string>& chat_template, Copy copy);

// A Hugging Face model in `type`, with the adapters added in.
OutputFolder merged_files(const Model& model, const ModelSource& source, at::ScalarType type);

}  // namespace ftune
