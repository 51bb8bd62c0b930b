#include "data/encoder.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "data/messages.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

std::vector<TokenId> find_start_ids(const Tokenizer& tokenizer) {
  std::vector<TokenId> ids = tokenizer.encode("a", Tokenizer::Specials::add).ids;
  const std::vector<TokenId> bare = tokenizer.encode("a", Tokenizer::Specials::none).ids;
  ids.erase(std::ranges::search(ids, bare).begin(), ids.end());
  return ids;
}

Example make_example(const TokenizedText& tokens, const std::vector<TokenRange>& targets) {
  Example example;
  example.ids = tokens.ids();
  example.is_target.resize(example.ids.size());
  for (const auto [begin, end] : targets) {
    for (std::size_t position = begin; position < end; ++position) example.is_target[position] = 1;
  }
  return example;
}

TokenRange find_reply(const TokenizedText& tokens, Span bytes, Remarks& remarks) {
  const TokenRange reply = tokens.covering(bytes);
  if (tokens.starts_before(reply, bytes.begin)) remarks.try_emplace(Remark::token_across_boundary);
  return reply;
}

// A template that knows nothing of tools renders a call as an empty reply, which would teach the
// model to say nothing.
void check_calls_are_written(const Json& message, std::string_view turn) {
  if (!message.contains("tool_calls")) return;
  for (const Json& call : message["tool_calls"]) {
    const auto& name = call["function"]["name"].get_ref<const std::string&>();
    if (turn.find(name) == std::string_view::npos) {
      throw InputError(
          "the chat template leaves out the call of \"{}\"; set chat_template to one that writes "
          "tool calls",
          name);
    }
  }
}

// Whether the text names the first tool.
bool lists_tools(const Json& tools, const RenderedChat& rendered) {
  const Json& tool = tools.front().contains("function") ? tools.front()["function"] : tools.front();
  if (!tool.contains("name") || !tool["name"].is_string()) return true;
  return rendered.text.find(tool["name"].get_ref<const std::string&>()) != std::string::npos;
}

}  // namespace

std::string find_spelled_token(const Json& messages, const std::vector<TokenId>& ids,
                               const Tokenizer& tokenizer) {
  std::vector<TokenId> seen;
  for (const TokenId id : ids) {
    if (!tokenizer.is_special(id) || std::ranges::count(seen, id) > 0) continue;
    seen.push_back(id);
    std::string token = tokenizer.piece(id);
    if (token.ends_with("think>")) continue;
    for (const Json& message : messages) {
      const auto* content = message["content"].get_ptr<const std::string*>();
      if (content != nullptr && content->find(token) != std::string::npos) return token;
    }
  }
  return "";
}

std::optional<ChatTemplate> choose_template(const DatasetRecipe& recipe, const Path& model_folder,
                                            const Tokenizer& tokenizer, std::time_t now) {
  const std::string& choice = recipe.chat_template;
  if (choice == "none") return std::nullopt;
  TemplateContext context{.special_tokens = tokenizer.special_tokens(),
                          .arguments = Json::parse(recipe.template_args),
                          .now = start_of_day(now)};
  if (choice == "auto") return ChatTemplate::load(model_folder, std::move(context));
  if (is_template_text(choice)) return ChatTemplate(choice, "chat_template", std::move(context));
  return ChatTemplate(read_file(choice), choice, std::move(context));
}

Encoder::Encoder(const DatasetRecipe& recipe, const Tokenizer& tokenizer,
                 std::optional<ChatTemplate> chat_template, std::vector<TokenId> stop_ids)
    : recipe_(&recipe),
      tokenizer_(&tokenizer),
      template_(std::move(chat_template)),
      start_ids_(find_start_ids(tokenizer)),
      stop_ids_(std::move(stop_ids)) {
  if (const auto eos = tokenizer.eos()) stop_ids_.insert(stop_ids_.begin(), *eos);
  if (template_) dialect_.emplace(*template_);
}

Encoded Encoder::encode(const PlainText& plain) const {
  if (plain.text.empty()) return {};
  TokenizedText tokens(plain.text, encode_with_start(plain.text), *tokenizer_, stop_ids_);
  const Span completion{plain.prompt_size, plain.text.size()};
  if (!tokens.through_closing_stop(tokens.covering(completion))) {
    if (stop_ids_.empty()) {
      throw InputError("the model has no token to end a text; set eos_token_id in its config.json");
    }
    tokens.append(stop_ids_.front());
  }

  Encoded encoded;
  std::vector<TokenRange> targets{tokens.all()};
  if (recipe_->response_marker) {
    targets = marked_replies(tokens, *recipe_->response_marker, encoded.remarks);
  } else if (recipe_->train_on != TrainOn::all) {
    targets = {find_reply(tokens, completion, encoded.remarks)};
  }
  encoded.example = make_example(tokens, targets);
  return encoded;
}

Encoded Encoder::encode(Chat chat) const {
  Encoded encoded;
  if (recipe_->system_prompt && !add_system_prompt(chat)) {
    encoded.remarks.try_emplace(Remark::own_system_prompt);
  }
  const ChatTemplate& chat_template = required_template();
  std::vector<std::string> reasoning;
  for (Json& message : chat.conversation.messages) {
    reasoning.push_back(reasoning_of(message));
    dialect_.value().adapt(message);
  }
  const RenderedChat rendered = chat_template.render_for_training(chat.conversation);
  // The template writes whatever BOS the model wants, so the tokenizer must not add another.
  const TokenizedText tokens(rendered.text,
                             tokenizer_->encode(rendered.text, Tokenizer::Specials::none),
                             *tokenizer_, stop_ids_);

  std::vector<TokenRange> targets;
  for (const Span turn : target_turns(chat, reasoning, rendered, encoded.remarks)) {
    const TokenRange reply = find_reply(tokens, turn, encoded.remarks);
    const std::optional<TokenRange> closed = tokens.through_closing_stop(reply);
    if (!closed) encoded.remarks.try_emplace(Remark::reply_without_stop);
    targets.push_back(closed.value_or(tokens.without_trailing_blanks(reply)));
  }
  if (recipe_->train_on == TrainOn::all) targets = {tokens.all()};
  encoded.example = make_example(tokens, targets);

  const auto& [messages, tools] = chat.conversation;
  if (!tools.is_null() && !lists_tools(tools, rendered)) {
    encoded.remarks.try_emplace(Remark::tools_unwritten);
  }
  if (std::string token = find_spelled_token(messages, tokens.ids(), *tokenizer_); !token.empty()) {
    encoded.remarks.emplace(Remark::special_token_in_text, std::move(token));
  }
  return encoded;
}

std::vector<TokenId> Encoder::encode_prompt(const PlainText& plain) const {
  return encode_with_start(plain.text).ids;
}

std::vector<TokenId> Encoder::encode_prompt(Chat chat) const {
  add_system_prompt(chat);
  const ChatTemplate& chat_template = required_template();
  for (Json& message : chat.conversation.messages) dialect_.value().adapt(message);
  const std::string text = chat_template.render(chat.conversation, true);
  return tokenizer_->encode(text, Tokenizer::Specials::none).ids;
}

const ChatTemplate& Encoder::required_template() const {
  if (!template_) {
    throw InputError("messages need a chat template, and there is none; set chat_template");
  }
  return *template_;
}

// Returns whether it did: a chat's own system message stays.
bool Encoder::add_system_prompt(Chat& chat) const {
  Json& messages = chat.conversation.messages;
  if (!recipe_->system_prompt || messages.front()["role"] == "system") return false;
  messages.insert(messages.begin(), make_message("system", *recipe_->system_prompt));
  ++chat.prompt_size;
  return true;
}

// `reasoning` is what each message had before the template saw it.
std::vector<Span> Encoder::target_turns(const Chat& chat, const std::vector<std::string>& reasoning,
                                        const RenderedChat& rendered, Remarks& remarks) const {
  const Json& messages = chat.conversation.messages;
  const std::string_view text = rendered.text;
  std::vector<Span> turns;
  bool has_removed = false;
  for (std::size_t i = 0, reply = 0, start = 0; i < messages.size(); ++i) {
    if (!is_reply(messages[i])) continue;
    const Span turn = rendered.assistant_turns.at(reply++);
    check_calls_are_written(messages[i], text.substr(turn.begin, turn.end - turn.begin));
    // From the reply before, because generation blocks may leave reasoning outside on purpose.
    const std::string_view written = text.substr(start, turn.end - start);
    start = turn.end;
    if (i < chat.prompt_size || turn.begin == turn.end || !is_trained_on(messages[i])) continue;

    const bool lacks_reasoning = written.find(reasoning[i]) == std::string_view::npos;
    if (lacks_reasoning && dialect_.value().writes_reasoning()) {
      has_removed = true;
      continue;
    }
    if (lacks_reasoning) remarks.try_emplace(Remark::reasoning_unwritten);
    turns.push_back(turn);
  }
  if (recipe_->train_on == TrainOn::last_turn && !turns.empty()) return {turns.back()};
  if (has_removed && recipe_->train_on != TrainOn::all)
    remarks.try_emplace(Remark::reasoning_removed);
  return turns;
}

// Text that was rendered elsewhere may spell its BOS out already.
Encoding Encoder::encode_with_start(std::string_view text) const {
  Encoding encoding = tokenizer_->encode(text, Tokenizer::Specials::none);
  if (std::ranges::mismatch(start_ids_, encoding.ids).in1 != start_ids_.end()) {
    encoding.ids.insert(encoding.ids.begin(), start_ids_.begin(), start_ids_.end());
    encoding.spans.insert(encoding.spans.begin(), start_ids_.size(), Span{});
  }
  return encoding;
}

// A reply runs from a marker through the next stop token. Where another marker comes first, nothing
// tells the reply from the question after it, so neither is a target.
std::vector<TokenRange> Encoder::marked_replies(const TokenizedText& tokens,
                                                std::string_view marker, Remarks& remarks) const {
  const std::string_view text = tokens.text();
  const bool last_only = recipe_->train_on == TrainOn::last_turn;
  std::vector<TokenRange> replies;
  std::size_t found = last_only ? text.rfind(marker) : text.find(marker);
  while (found != std::string_view::npos) {
    const std::size_t begin = found + marker.size();
    found = text.find(marker, begin);
    const TokenRange rest = find_reply(tokens, {begin, std::min(found, text.size())}, remarks);
    if (const std::optional<TokenRange> reply = tokens.through_first_stop(rest)) {
      replies.push_back(*reply);
    } else {
      remarks.try_emplace(Remark::reply_without_end);
    }
  }
  return replies;
}

}  // namespace ftune
