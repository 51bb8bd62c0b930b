// A model as the files that PEFT and transformers load, with its tokenizer and its settings.
#pragma once

#include "model/model.hpp"
#include "run/stored_types.hpp"
#include "run/text_files.hpp"
#include "setup/model_source.hpp"
#include "weights/folder.hpp"

namespace ftune {

// An export holds what the model computes with; a checkpoint needs the fp32 masters behind that.
// Of split masters it has only the values, as the optimizer's state has the rest. Adapters are
// always written from their masters.
enum class Copy : std::uint8_t { values, masters };

// A PEFT adapter if the model has one, or else a Hugging Face model.
OutputFolder export_files(const Model& model, const ModelSource& source, const Usage& usage,
                          Copy copy);

// What a checkpoint, or any other result, holds, as its run would have written final/ but for the
// card. An adapter needs no base for that.
OutputFolder result_files(const Path& result, Precision precision, Usage usage);
// Writes those, with the checkpoint's own settings.
void write_export(const Path& checkpoint, Precision precision, const Path& to);

// A Hugging Face model in `type`, but for what is `unrounded`, with the adapters added in.
OutputFolder merged_files(const Model& model, const ModelSource& source, Usage usage,
                          at::ScalarType type, Unrounded unrounded);

}  // namespace ftune
