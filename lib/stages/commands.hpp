// One entry for each command. Results go to standard output, and failures are thrown.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

// What to do when `output_dir` holds an earlier run.
enum class EarlierRun : std::uint8_t { refuse, overwrite };

void sft(const Recipe& recipe, EarlierRun earlier);

struct InspectRequest {
  bool json = false;
  bool validation = false;
  std::int64_t count = 3;
};
void inspect(const Recipe& recipe, const InspectRequest& request);

// Validation loss of the recipe's model, or of what was trained in `trained`.
void eval(const Recipe& recipe, const std::optional<Path>& trained, bool json);

struct GenerateRequest {
  std::optional<Path> trained;
  std::string model;  // Used without `trained`.
  std::optional<std::string> prompt;
  std::optional<Path> input;  // With neither this nor a prompt, it is a chat.
  std::optional<std::string> system_prompt;
  std::string device = "auto";
  Precision precision = Precision::automatic;
  std::int64_t max_new_tokens = 256;
  double temperature = 0;
  std::int64_t seed = 42;
};
void generate(const GenerateRequest& request);

// What to tell the user of an exception from any layer, LibTorch's included: no stack trace.
std::string explain(const std::exception& failure);

}  // namespace ftune
