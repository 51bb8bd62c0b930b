#include "tools/agent.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "data/encoder.hpp"
#include "data/messages.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

tools::ToolChat chat_for(const DatasetRecipe& recipe, const ModelText& model,
                         const Tokenizer& tokenizer) {
  for (const DatasetRecipe& source : recipe.sources) {
    if (source.chat_template == recipe.chat_template &&
        source.template_args == recipe.template_args)
      continue;
    throw InputError(
        "with tools, a data set's sources must share one chat_template and one template_args. A "
        "row may have chat_template_kwargs of its own");
  }
  std::optional<ChatTemplate> found = choose_template(recipe, model.folder, tokenizer, model.now);
  if (!found)
    throw InputError("tools need a chat template, and there is none; set dataset.chat_template");
  return {*std::move(found), tokenizer};
}

}  // namespace

Agent::Agent(const Recipe& recipe, const ModelText& model)
    : recipe_(recipe.grpo.value()),
      tokenizer_(Tokenizer::load(model.folder)),
      chat_(chat_for(recipe.dataset, model, tokenizer_)),
      derived_columns_(recipe_.derived_columns),
      toolbox_(recipe_.tools, recipe_.environment) {
  if (const auto& validation = recipe.validation_dataset; validation && !validation->fraction)
    validation_chat_.emplace(chat_for(validation->dataset, model, tokenizer_));
}

Conversation Agent::conversation_of(const Json& row) const {
  constexpr const char* kArguments = "chat_template_kwargs";
  const Json& prompt = row.at("prompt");
  if (prompt.is_array() && prompt.front().at("content").is_array())
    throw InputError(
        "ftune takes no pictures with tools or an environment; leave out one of the two");
  return {.messages = prompt.is_array()
                          ? prompt
                          : Json::array({make_message("user", prompt.get<std::string>())}),
          .tools = toolbox_.schemas_for(row),
          .arguments = read_template_arguments(row.value(kArguments, Json()), kArguments)};
}

// Schemas add the same to all prompts of one kind, but for how tokens merge at their edges. So only
// one of each kind is rendered.
void Agent::measure(const Dataset& prompts, bool for_validation) {
  constexpr std::int64_t kForEdges = 8;
  std::map<std::string, std::int64_t> added_by_kind;
  for (std::int64_t index = 0; index < prompts.size(); ++index) {
    const Example bare = prompts[index];
    try {
      Json row = Json::parse(prompts.row(index));
      if (toolbox_.has_environment()) row = derived_columns_.added_to(std::move(row));
      const Conversation conversation = conversation_of(row);
      const Json kind{conversation.messages.front()["role"], conversation.arguments,
                      conversation.tools, row.value("tools", Json())};
      const auto [entry, is_new] = added_by_kind.try_emplace(kind.dump());
      if (is_new)
        entry->second =
            std::ssize(chat(for_validation).prompt(conversation).ids) - std::ssize(bare.ids);
      const std::int64_t own =
          toolbox_.has_environment() ? recipe_.max_prompt_length : std::ssize(bare.ids);
      longest_prompt_ = std::max(longest_prompt_, own + entry->second + kForEdges);
    } catch (const InputError& error) {
      throw InputError("{}: {}", bare.source, error.what());
    }
  }
}

}  // namespace ftune
