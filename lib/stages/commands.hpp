// One entry for each command. Results go to standard output, and failures are thrown.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gguf/file_type.hpp"
#include "parallel/failure.hpp"
#include "recipe/recipe.hpp"
#include "run/options.hpp"
#include "support/files.hpp"

namespace ftune {

// With the recipe's objective.
Ending train(const Recipe& recipe, const RunOptions& how);

// `from` is a checkpoint or a run folder.
Ending resume(const Path& from, Overrides overrides, const RunOptions& how);

Ending verify(const Path& folder, Overrides overrides, bool trust_code, bool json);

struct ExportRequest {
  Path to;  // A folder, unless its name ends in .gguf.
  bool merge = false;
  std::optional<gguf::FileType> gguf_type;  // By default, the type that a merge is in.
};
void export_model(const Path& folder, Overrides overrides, const ExportRequest& request);

// Prints a recipe that suits both, and this machine. Without either, it looks at nothing.
void init(const std::optional<std::string>& model, const std::optional<std::string>& data,
          Overrides overrides);

void show_plan(const Recipe& recipe, bool json);

struct InspectRequest {
  bool json = false;
  bool validation = false;
  std::int64_t count = 3;
  bool trust_code = false;
};
void inspect(const Recipe& recipe, const InspectRequest& request);

struct EvalRequest {
  std::optional<Path> trained;  // In place of the recipe's model.
  std::optional<Path> to;       // For each row's reply and scores.
  bool json = false;
};
// Prints what a run's validation measures. The `overrides` are already part of the recipe.
void eval(const Recipe& recipe, const EvalRequest& request, Overrides overrides);

struct GenerateRequest {
  std::optional<Path> trained;
  std::string model;  // Used without `trained`.
  std::optional<std::string> prompt;
  std::vector<Path> images;               // For the prompt, or a chat's first message.
  std::optional<Path> input;              // With neither this nor a prompt, it is a chat.
  std::vector<std::string> column_names;  // Of `input`, in place of the run's.
  std::optional<std::string> system_prompt;
  std::optional<std::string> prompt_pattern;
  std::vector<std::string> devices{"auto"};  // The layers are split over several.
  Precision precision = Precision::automatic;
  std::optional<std::int64_t>
      max_new_tokens;  // By default 256, or the limit of the run's episodes.
  bool tools = true;   // Whether to run those that `trained` had.
  bool trust_code = false;
  double temperature = 0;
  std::int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  std::vector<std::string> stop;
  std::int64_t seed = 42;
};
void generate(const GenerateRequest& request);

}  // namespace ftune
