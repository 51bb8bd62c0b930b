#include "data/encoder.hpp"

#include <algorithm>
#include <string>
#include <utility>
#include <variant>

#include "data/history.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

std::vector<TokenId> find_start_ids(const Tokenizer& tokenizer) {
  std::vector<TokenId> ids = tokenizer.encode("a", Tokenizer::Specials::add).ids;
  const std::vector<TokenId> bare = tokenizer.encode("a", Tokenizer::Specials::none).ids;
  ids.erase(std::ranges::search(ids, bare).begin(), ids.end());
  return ids;
}

// Older processors keep their template in JSON.
ChatTemplate read_template(const Path& file, TemplateContext context) {
  if (file.extension() != ".json") return {read_file(file), file.string(), std::move(context)};
  const Json saved = read_json(file);
  if (!saved.contains("chat_template") || !saved["chat_template"].is_string()) {
    throw InputError("{}: it has no chat_template that is text. Save the template as a .jinja file",
                     file.string());
  }
  return {saved["chat_template"].get<std::string>(), file.string(), std::move(context)};
}

std::optional<ChatTemplate> own_template(const Path& model_folder, TemplateContext context) {
  if (auto tokenizers = ChatTemplate::load(model_folder, context)) return tokenizers;
  const Path processors = model_folder / "chat_template.json";
  if (!exists(processors) || !read_picture_processor(model_folder)) return std::nullopt;
  return read_template(processors, std::move(context));
}

}  // namespace

std::optional<ChatTemplate> choose_template(const DatasetRecipe& recipe, const Path& model_folder,
                                            const Tokenizer& tokenizer, std::time_t now) {
  const std::string& choice = recipe.chat_template;
  if (choice == "none") return std::nullopt;
  TemplateContext context{.special_tokens = tokenizer.special_tokens(),
                          .arguments = Json::parse(recipe.template_args),
                          .now = start_of_day(now)};
  if (choice == "auto") return own_template(model_folder, std::move(context));
  if (is_template_text(choice)) return ChatTemplate(choice, "chat_template", std::move(context));
  return read_template(choice, std::move(context));
}

Encoder::Encoder(const DatasetRecipe& recipe, const Tokenizer& tokenizer,
                 std::optional<ChatTemplate> chat_template, std::vector<TokenId> stop_ids,
                 PictureTokens pictures)
    : recipe_(&recipe),
      tokenizer_(&tokenizer),
      start_ids_(find_start_ids(tokenizer)),
      stop_ids_(std::move(stop_ids)) {
  if (const auto eos = tokenizer.eos()) stop_ids_.insert(stop_ids_.begin(), *eos);
  if (chat_template)
    chats_.emplace(recipe, tokenizer, *std::move(chat_template), stop_ids_, std::move(pictures));
}

EncodedRow Encoder::encode(Content content, std::int64_t max_length,
                           const RowPictures& pictures) const {
  auto* chat = std::get_if<Chat>(&content);
  if (chat == nullptr) return encode_plain(std::get<PlainText>(content));
  EncodedRow row = recipe_->truncate_history
                       ? encode_latest_exchanges(chats(), std::move(*chat), max_length)
                       : chats().encode(std::move(*chat), max_length);
  for (Example& example : row.examples) pictures.complete(example.pictures);
  return row;
}

EncodedPrompt Encoder::encode_prompt(Content prompt, const RowPictures& pictures) const {
  auto* chat = std::get_if<Chat>(&prompt);
  EncodedPrompt encoded = chat != nullptr
                              ? chats().encode_prompt(std::move(*chat))
                              : EncodedPrompt{.ids = with_start(std::get<PlainText>(prompt)).ids()};
  if (encoded.ids.empty()) {
    throw InputError("the prompt is empty; give the model some text to go on from");
  }
  pictures.complete(encoded.pictures);
  return encoded;
}

const ChatEncoder& Encoder::chats() const {
  if (!chats_) {
    throw InputError("messages need a chat template, and there is none; set chat_template");
  }
  return *chats_;
}

EncodedRow Encoder::encode_plain(const PlainText& plain) const {
  if (plain.text.empty()) return {};
  TokenizedText tokens = with_start(plain);
  const Span completion{plain.prompt_size, plain.text.size()};
  if (!tokens.through_closing_stop(tokens.covering(completion))) {
    if (stop_ids_.empty()) {
      throw InputError("the model has no token to end a text; set eos_token_id in its config.json");
    }
    tokens.append(stop_ids_.front());
  }

  EncodedRow row;
  std::vector<TokenRange> targets{tokens.all()};
  if (recipe_->response_marker) {
    targets = marked_replies(tokens, *recipe_->response_marker, row.remarks);
  } else if (recipe_->train_on != TrainOn::all) {
    targets = {tokens.covering(completion)};
  }
  if (plain.prompt_size == 0 && !recipe_->response_marker) row.shared_start = start_ids_.size();
  Example& example = row.examples.emplace_back(Example{.ids = tokens.ids()});
  example.is_target.resize(example.ids.size());
  for (const TokenRange range : targets) {
    fill(example.is_target, range, 1);
    const TokenRange closed = tokens.through_closing_stop(range).value_or(range);
    if (const std::optional<TokenId> end = tokens.ending(closed)) row.turn_ends.push_back(*end);
  }
  return row;
}

// Text that was rendered elsewhere may spell its BOS out already.
TokenizedText Encoder::with_start(const PlainText& plain) const {
  TokenizedText tokens(plain.text, plain.prompt_size, *tokenizer_, stop_ids_);
  if (std::ranges::mismatch(start_ids_, tokens.ids()).in1 != start_ids_.end()) {
    tokens.prepend(start_ids_);
  }
  return tokens;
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
    const TokenRange rest = tokens.covering({begin, std::min(found, text.size())});
    if (tokens.starts_before(rest, begin)) remarks.try_emplace(Remark::token_across_marker);
    if (const std::optional<TokenRange> reply = tokens.through_first_stop(rest)) {
      replies.push_back(*reply);
    } else {
      remarks.try_emplace(Remark::reply_without_end);
    }
  }
  return replies;
}

}  // namespace ftune
