#include "data/prompt.hpp"

#include <utility>
#include <variant>

#include "data/encoder.hpp"
#include "data/files/row_file.hpp"
#include "data/formats.hpp"
#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "data/tally.hpp"
#include "support/error.hpp"

namespace ftune {

// Never moved, because the encoder points at the two members before it.
struct Prompter::Parts {
  Parts(const Path& model_folder, DatasetRecipe settings, std::time_t now)
      : recipe(std::move(settings)),
        tokenizer(Tokenizer::load(model_folder)),
        encoder(recipe, tokenizer, choose_template(recipe, model_folder, tokenizer, now)) {}

  std::vector<TokenId> encode(Content prompt) const {
    auto* chat = std::get_if<Chat>(&prompt);
    std::vector<TokenId> ids = chat != nullptr ? encoder.encode_prompt(std::move(*chat))
                                               : encoder.encode_prompt(std::get<PlainText>(prompt));
    if (ids.empty())
      throw InputError("the prompt is empty; give the model some text to go on from");
    return ids;
  }

  DatasetRecipe recipe;
  Tokenizer tokenizer;
  Encoder encoder;
};

Prompter::Prompter(const Path& model_folder, const DatasetRecipe& recipe, std::time_t now)
    : parts_(std::make_unique<Parts>(model_folder, recipe, now)) {
  if (recipe.system_prompt && !has_template()) {
    throw InputError("a system prompt needs a chat template, and there is none. Leave it out");
  }
}

Prompter::Prompter(Prompter&& other) noexcept = default;
Prompter& Prompter::operator=(Prompter&& other) noexcept = default;
Prompter::~Prompter() = default;

const Tokenizer& Prompter::tokenizer() const { return parts_->tokenizer; }

bool Prompter::has_template() const { return parts_->encoder.chat_template().has_value(); }

std::vector<std::int32_t> Prompter::encode(std::string_view prompt) const {
  if (!has_template()) return parts_->encode(PlainText{.text = std::string(prompt)});
  return encode(std::vector{Turn{.role = "user", .content = std::string(prompt)}});
}

std::vector<std::int32_t> Prompter::encode(std::span<const Turn> turns) const {
  Json messages = Json::array();
  for (const Turn& turn : turns) messages.push_back(make_message(turn.role, turn.content));
  Chat chat;
  chat.conversation.messages = read_messages(std::move(messages), "messages");
  return parts_->encode(std::move(chat));
}

std::vector<PromptRow> Prompter::read(const Path& file) const {
  const DatasetRecipe& recipe = parts_->recipe;
  RowFile rows(file, file.filename(),
               [&](const Json& row) { return has_prompt_layout(row, recipe); });
  std::vector<PromptRow> prompts;
  Tally bad;
  while (const std::optional<Row> row = rows.next()) {
    try {
      const Json values = row->parse();
      const bool is_json_line =
          row->value.is_null() && row->text.find_first_of("\r\n") == std::string_view::npos;
      prompts.push_back({.source = row->source,
                         .json = is_json_line ? std::string(row->text) : to_spaced_text(values),
                         .ids = parts_->encode(read_prompt(
                             values, detect_prompt_layout(values, recipe), has_template()))});
    } catch (const InputError& error) {
      bad.add(row->source, error.what());
    }
  }
  if (!bad.empty()) throw InputError("{}\nEach row needs a prompt or messages", bad.list());
  if (prompts.empty()) {
    throw InputError("{}: the file has no rows. Write one JSON object a line", file.string());
  }
  return prompts;
}

}  // namespace ftune
