#include "run/trainer_checkpoint.hpp"

#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "support/error.hpp"
#include "support/shell.hpp"

namespace ftune {
namespace {

bool is_trainers(const Path& folder) {
  std::error_code unreadable;
  return exists(folder / "trainer_state.json", unreadable);
}

// The folder itself, or else its checkpoint-N with the highest N.
std::optional<Path> newest_in(const Path& folder) {
  if (is_trainers(folder)) return folder;
  const auto order = [](const Path& path) { return std::pair(path.native().size(), path); };
  std::optional<Path> newest;
  std::error_code unreadable;
  for (const Path& path : std::filesystem::directory_iterator(folder, unreadable)) {
    if (path.filename().string().starts_with("checkpoint-") && is_trainers(path) &&
        (!newest || order(*newest) < order(path)))
      newest = path;
  }
  return newest;
}

}  // namespace

void refuse_trainer_checkpoint(const Path& folder) {
  const std::optional<Path> checkpoint = newest_in(folder);
  if (!checkpoint) return;
  const bool is_adapter = exists(*checkpoint / "adapter_config.json");
  throw InputError(
      "{} is a checkpoint of TRL, or of another trainer that is built on transformers. ftune reads "
      "its weights, but not its optimizer's state. To train on from them, start a new run with "
      "{} {}{}",
      checkpoint->string(), is_adapter ? "--model.adapter" : "--model.name",
      shell_word(checkpoint->string()), is_adapter ? " --lora=false" : "");
}

}  // namespace ftune
