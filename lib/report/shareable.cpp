#include "report/shareable.hpp"

#include "recipe/load.hpp"
#include "recipe/objectives/declaration.hpp"
#include "report/run_files.hpp"

namespace ftune {
namespace {

void shorten(DatasetRecipe& data) {
  for (Path& path : data.path) path = shareable_name(path);
  for (DatasetRecipe& source : data.sources) shorten(source);
  if (!is_template_text(data.chat_template))
    data.chat_template = shareable_name(data.chat_template);
}

void shorten(ProgramRecipe& program) {
  program.file = shareable_name(program.file);
  if (program.python) program.python = shareable_name(*program.python);
  if (program.run.empty()) return;
  program.run.front() = shareable_name(program.run.front());
  if (program.run.size() > 1) program.run = {program.run.front(), "..."};
}

}  // namespace

std::string hub_id_of(const Path& name) {
  if (name.is_relative()) return name;
  constexpr std::string_view kPrefix = "models--";
  std::string id = name.parent_path().parent_path().filename();
  if (name.parent_path().filename() != "snapshots" || !id.starts_with(kPrefix)) return {};
  id.erase(0, kPrefix.size());
  if (const std::size_t at = id.find("--"); at != std::string::npos) id.replace(at, 2, "/");
  return id;
}

std::string shareable_name(const Path& path) {
  if (path.is_relative()) return path;
  if (std::string id = hub_id_of(path); !id.empty()) return id;
  // Every run has a folder of that name.
  if (path.filename() == "final") return path.parent_path().filename() / path.filename();
  return path.filename();
}

std::string shareable_yaml(Recipe recipe) {
  recipe.output_dir = RunFiles(recipe.output_dir).name();
  recipe.model.name = shareable_name(recipe.model.name);
  if (recipe.model.adapter) recipe.model.adapter = shareable_name(*recipe.model.adapter);
  if (std::string* teacher = teacher_in(recipe)) *teacher = shareable_name(*teacher);
  shorten(recipe.dataset);
  if (recipe.validation_dataset) shorten(recipe.validation_dataset->dataset);
  for (RewardRecipe& reward : rewards_in(recipe)) shorten(reward);
  for (ProgramRecipe* tool : tools_in(recipe)) shorten(*tool);
  for (RewardRecipe& metric : recipe.evaluation.metrics) shorten(metric);
  recipe.logging = {};
  return to_yaml(recipe);
}

}  // namespace ftune
