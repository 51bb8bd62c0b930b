#include "run/advice.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "checkpoint/record.hpp"
#include "recipe/load.hpp"
#include "recipe/objectives/declaration.hpp"
#include "support/json.hpp"
#include "support/shell.hpp"

namespace ftune {
namespace {

std::string_view on_precision(const Recipe& recipe) {
  return recipe.model.precision == Precision::fp16
             ? "The model may also outgrow fp16, which a new run in bf16 or fp32 avoids. "
             : "";
}

// The command line takes text letter for letter, without YAML's quotes.
std::string as_typed(const std::string& yaml) {
  return yaml.starts_with('"') ? Json::parse(yaml).get<std::string>() : yaml;
}

// The overrides that turn `from` into `recipe` at a lower rate: one that has worked, if it can.
std::string overrides_for_lower_rate(const Recipe& from, Recipe recipe) {
  constexpr double kCautious = 1e-4;
  const double worked = from.optimizer.lr < recipe.optimizer.lr ? from.optimizer.lr : kCautious;
  recipe.optimizer.lr =
      std::stod(fmt::format("{:.2g}", std::min(recipe.optimizer.lr / 10, worked)));
  for (double* rate : {&recipe.lr_scheduler.min_lr, &recipe.lr_scheduler.start_lr})
    *rate = std::min(*rate, recipe.optimizer.lr);
  std::string words = fmt::format(" --optimizer.lr {}", recipe.optimizer.lr);
  for (const RecipeChange& change : differences(from, recipe)) {
    if (change.key != "output_dir" && change.key != "optimizer.lr")
      words += fmt::format(" --{} {}", change.key, shell_word(as_typed(change.after)));
  }
  return words;
}

}  // namespace

std::string resume_command(const RunFiles& run) {
  return "ftune resume --ckpt " + shell_word(run.path().string());
}

std::string advice_on_examples(const Recipe& recipe, const RunFiles& run, const Path& checkpoint) {
  return fmt::format(
      "None reached the weights, which are saved in {}. Look at the examples named above. If you "
      "mend them, resume with --allow_changed_data, and if they are sound, with a lower "
      "optimizer.lr. {}To go on past them: {}",
      checkpoint.string(), on_precision(recipe), resume_command(run));
}

std::string advice_on_weights(const Recipe& recipe, const RunFiles& run,
                              const std::optional<Path>& sound) {
  const std::string cause =
      fmt::format("An earlier update has ruined the weights. {}", on_precision(recipe));
  if (!sound) {
    return fmt::format(
        "{}There is no checkpoint from before that. To start again at a lower rate: ftune {} {} "
        "--overwrite{}",
        cause, objective_of(recipe).name, shell_word(run.recipe().string()),
        overrides_for_lower_rate(recipe, recipe));
  }
  const std::string command =
      sound->parent_path() == run.checkpoints()
          ? resume_command(run)
          : fmt::format("ftune resume --ckpt {} --output_dir {} --overwrite",
                        shell_word(sound->string()), shell_word(run.path().string()));
  return fmt::format(
      "{}The last checkpoint from before that is {}. To go on from there at a lower rate: {}{}",
      cause, sound->string(), command,
      overrides_for_lower_rate(read_recorded_recipe(*sound / kRecipeFile), recipe));
}

}  // namespace ftune
