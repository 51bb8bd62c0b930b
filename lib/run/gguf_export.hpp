// A result as one GGUF file for llama.cpp, with a Modelfile beside it for Ollama.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "gguf/file_type.hpp"
#include "model/gguf/layout.hpp"
#include "run/text_files.hpp"
#include "setup/model_source.hpp"
#include "support/example.hpp"

namespace ftune {

class GgufExport {
 public:
  // Reads no weights. Throws InputError if llama.cpp can't run the model or its tokenizer, or if
  // either file would replace another. `longest` is the most tokens that the run allowed.
  GgufExport(const ModelSource& source, const Usage& usage, std::int64_t longest, const Path& to);

  // Loads `source` with `load`, merges it and writes both files. Logs its KL on `example`.
  void write(const ModelSource& source, const std::function<Model()>& load, gguf::FileType type,
             const Example& example);

 private:
  Path path_;
  gguf::Layout layout_;
  std::string modelfile_;
  Path modelfile_path_;
};

}  // namespace ftune
