#include "data/settings.hpp"

#include <string>

#include "data/layout.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

void refuse_impossible(const DatasetRecipe& recipe, std::string_view section, DatasetFormat format,
                       bool has_template) {
  const std::string_view rows = format_name(format);
  const bool has_turns = format != DatasetFormat::text && format != DatasetFormat::tokens;
  if (recipe.prompt_pattern && !is_single_turn(format)) {
    throw InputError("{}.prompt_pattern: {} rows have no single prompt. Remove it", section, rows);
  }
  if (recipe.train_on == TrainOn::each_turn && !has_turns) {
    throw InputError("{}.train_on: {} rows have no turns. Remove it", section, rows);
  }
  if (has_turns && !is_single_turn(format) && !has_template) {
    throw InputError("{}.chat_template: chat rows need a template, and {}. Give a file or its text",
                     section,
                     recipe.chat_template == "none" ? "this is none" : "the model has none");
  }
  if (recipe.system_prompt && !has_turns) {
    throw InputError("{}.system_prompt: {} rows have no place for one. Remove it", section, rows);
  }
  if (recipe.system_prompt && !has_template) {
    throw InputError(
        "{0}.system_prompt: it needs a chat template. Set {0}.chat_template, or remove it",
        section);
  }
  if (recipe.response_marker && format != DatasetFormat::text) {
    throw InputError("{}.response_marker: it is for text rows, and these are {} rows. Remove it",
                     section, rows);
  }
  if (recipe.response_marker && recipe.response_marker->empty()) {
    throw InputError("{}.response_marker: it is empty. Give the text before each reply", section);
  }
  if (recipe.response_marker && recipe.train_on == TrainOn::all) {
    throw InputError("{}.response_marker: `train_on: all` leaves it nothing to mask. Remove one",
                     section);
  }
  if (recipe.train_on == TrainOn::last_turn && !has_turns && !recipe.response_marker) {
    throw InputError("{}.train_on: {} rows have no turns, so no last one. Remove it{}", section,
                     rows, format == DatasetFormat::text ? ", or set response_marker" : "");
  }
}

void mention_idle(const DatasetRecipe& recipe, std::string_view section, DatasetFormat format,
                  bool has_template, Notes& notes) {
  const auto mention = [&](std::string_view key, std::string_view reason) {
    notes.warn("{}.{} has no effect: these {} rows {}", section, key, format_name(format), reason);
  };
  if (!has_template && recipe.chat_template != "auto" && recipe.chat_template != "none") {
    mention("chat_template", "go through no template");
  }
  if (!has_template && recipe.template_args != "{}") {
    mention("template_args", "go through no template");
  }
  for (const auto& [column, key] : recipe.columns) {
    if (column == "unused" || column == "images" || format_reads(format, column)) continue;
    mention("columns." + column, "have no such column");
  }
}

}  // namespace

DatasetRecipe without_empty_wording(DatasetRecipe recipe) {
  if (recipe.system_prompt == "") recipe.system_prompt.reset();
  if (recipe.prompt_pattern == "") recipe.prompt_pattern.reset();
  return recipe;
}

void check_settings(const DatasetRecipe& recipe, std::string_view section, DatasetFormat format,
                    bool has_template, Notes& notes) {
  refuse_impossible(recipe, section, format, has_template);
  mention_idle(recipe, section, format, has_template, notes);
}

}  // namespace ftune
