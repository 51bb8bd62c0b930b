#include "data/chat_encoder.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "data/masks.hpp"
#include "data/messages.hpp"
#include "data/pictures/seams.hpp"
#include "data/thought.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

std::vector<std::string> spell(const std::vector<TokenId>& ids, const Tokenizer& tokenizer) {
  std::set<std::string> pieces;
  for (const TokenId id : ids) {
    if (tokenizer.is_added(id)) pieces.insert(tokenizer.piece(id));
  }
  return {pieces.begin(), pieces.end()};
}

Conversation first_messages(const Conversation& whole, std::size_t count, const Json& arguments) {
  const auto start = whole.messages.begin();
  return {Json::array_t(start, start + static_cast<std::ptrdiff_t>(count)), whole.tools, arguments};
}

bool is_tag(std::string_view token) {
  return std::ranges::any_of(thought_tags, [&](const ThoughtTags& tags) {
    return tags.opening.starts_with(token) || tags.closing == token;
  });
}

void note_spelled_token(const Json& messages, const std::vector<TokenId>& ids,
                        const Tokenizer& tokenizer, Remarks& remarks) {
  std::set<TokenId> seen;
  for (const TokenId id : ids) {
    if (!tokenizer.is_special(id) || !seen.insert(id).second) continue;
    const std::string token = tokenizer.piece(id);
    const auto spells = [&](const Json& message) {
      return content_of(message).find(token) != std::string_view::npos;
    };
    if (!is_tag(token) && std::ranges::any_of(messages, spells)) {
      remarks.try_emplace(Remark::special_token_in_text, token);
    }
  }
}

}  // namespace

// The examples of one chat while they are made. Replies are added from the last to the first, so
// that each can look for its place in the longer ones.
class ChatEncoder::Drafts {
 public:
  Drafts(const ChatEncoder& encoder, const Conversation& conversation, EncodedRow& row)
      : encoder_(encoder),
        writer_(encoder.writer_),
        conversation_(conversation),
        marked_(conversation),
        pieces_(mark_pieces(marked_)),
        row_(row) {}

  // The finished conversation, with thinking as its message `reply` needs it.
  void add_whole(std::size_t reply) {
    Conversation whole = conversation_;
    writer_.match_thinking(whole, whole.messages[reply]);
    open(whole, {.text = writer_.finished(whole)});
  }

  void add_reply(std::size_t index, bool may_share) {
    Conversation own = first_messages(conversation_, index + 1, conversation_.arguments);
    const bool thinks = writer_.match_thinking(own, own.messages.back());
    row_.thinks = thinks || row_.thinks.value_or(false);
    Passage passage = writer_.passage(own);
    passage.reply = without_final_blanks(passage.text, passage.reply);

    std::size_t home = may_share ? 0 : drafts_.size();
    while (home < drafts_.size() && !fits(passage, drafts_[home].tokens)) ++home;
    if (home == drafts_.size()) open(own, passage);
    homes_[index] = home;
    if (passage.reply.begin < passage.reply.end && !is_left_out(index, drafts_[home])) {
      learn(passage, drafts_[home]);
    }
  }

  void learn_all() {
    for (Draft& draft : drafts_) std::ranges::fill(draft.is_target, 1);
  }

  // A reply's pieces must be where it is learnt; others in any example. Templates remove the
  // reasoning of earlier replies on purpose, unless all is to be learnt.
  void finish(std::size_t last_message, bool needs_all_reasoning) {
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const std::optional<std::size_t> message = pieces_[i].message;
      const auto has = [&](const Draft& draft) { return draft.places[i].has_value(); };
      const auto home = message ? homes_.find(*message) : homes_.end();
      const bool is_spare = (message && *message > last_message) ||
                            (pieces_[i].kind == Piece::Kind::reasoning && !needs_all_reasoning);
      if (home != homes_.end() ? !has(drafts_[home->second])
                               : !is_spare && std::ranges::none_of(drafts_, has)) {
        encoder_.account_for(pieces_[i], conversation_.messages, row_.remarks);
      }
    }
    for (Draft& draft : drafts_ | std::views::reverse) {
      if (std::ranges::count(draft.is_target, 1) == 0) continue;
      note_spelled_token(conversation_.messages, draft.tokens.ids(), *encoder_.tokenizer_,
                         row_.remarks);
      Example example{.ids = draft.tokens.ids(), .is_target = std::move(draft.is_target)};
      example.pictures =
          writer_.pictures().find(example.ids, conversation_.messages, *encoder_.tokenizer_);
      for (const Picture& picture : example.pictures) {
        std::fill(example.is_target.begin() + picture.begin,
                  example.is_target.begin() + picture.end, 0);
      }
      row_.examples.push_back(std::move(example));
    }
  }

 private:
  struct Draft {
    TokenizedText tokens;
    Places places;
    std::vector<std::uint8_t> is_target;
  };

  void open(const Conversation& written, const Passage& passage) {
    const Conversation marked = first_messages(marked_, written.messages.size(), written.arguments);
    const std::string with_marks =
        passage.is_as_finished ? writer_.finished(marked) : writer_.unmasked_passage(marked).text;
    // The template writes whatever BOS the model wants, so none is added.
    TokenizedText tokens(passage.text, passage.prompt_size, *encoder_.tokenizer_,
                         encoder_.stop_ids_);
    std::vector<std::uint8_t> is_target(tokens.ids().size());
    drafts_.push_back(
        {std::move(tokens), find_pieces(with_marks, pieces_.size()), std::move(is_target)});
  }

  // Whether `tokens` start with the passage's prompt and reply. Some templates end only the last
  // reply with the EOS, so another stop token will do, and the passage then ends with that.
  bool fits(Passage& passage, const TokenizedText& tokens) const {
    const std::string_view text = Span{0, passage.reply.end}.of(passage.text);
    const std::size_t body = text.size() - writer_.closing_stop_size(passage.reply.of(text));
    if (passage.reply.begin == passage.reply.end ||
        !tokens.text().starts_with(text.substr(0, body))) {
      return false;
    }
    const std::optional<std::size_t> end = body == text.size() ? body : tokens.end_of_stop_at(body);
    if (!end || !tokens.starts_with_prompt(passage.prompt_size)) return false;
    passage.reply.end = *end;
    return true;
  }

  // With all of its text given up, a reply would teach the model to say nothing.
  bool is_left_out(std::size_t index, const Draft& draft) const {
    bool has_pieces = false;
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      if (pieces_[i].message != index) continue;
      if (draft.places[i]) return false;
      has_pieces = true;
    }
    return has_pieces;
  }

  void learn(const Passage& passage, Draft& draft) {
    const TokenRange turn = draft.tokens.covering(passage.reply);
    const TokenRange reply = draft.tokens.through_closing_stop(turn).value_or(turn);
    fill(draft.is_target, reply, 1);
    for (const Span bytes : passage.masked) fill(draft.is_target, draft.tokens.masking(bytes), 0);
    if (const std::optional<TokenId> end = draft.tokens.ending(reply)) {
      row_.turn_ends.push_back(*end);
    } else {
      row_.remarks.try_emplace(Remark::reply_without_stop);
    }
  }

  const ChatEncoder& encoder_;
  const ChatWriter& writer_;
  const Conversation& conversation_;
  Conversation marked_;
  std::vector<Piece> pieces_;
  EncodedRow& row_;
  std::vector<Draft> drafts_;
  std::map<std::size_t, std::size_t> homes_;  // A reply's index -> its draft's.
};

ChatEncoder::ChatEncoder(const DatasetRecipe& recipe, const Tokenizer& tokenizer,
                         ChatTemplate chat_template, std::vector<TokenId> stop_ids,
                         PictureTokens pictures)
    : recipe_(&recipe),
      tokenizer_(&tokenizer),
      stop_ids_(std::move(stop_ids)),
      writer_(std::move(chat_template), spell(stop_ids_, tokenizer), std::move(pictures)) {}

EncodedRow ChatEncoder::encode(Chat chat, std::int64_t max_length) const {
  EncodedRow row;
  add_system_prompt(chat, row.remarks);
  writer_.pictures().keep_spelled_tokens_as_text(chat.conversation);
  const Json& messages = chat.conversation.messages;
  const std::size_t last = messages.size() - 1;
  Drafts drafts(*this, chat.conversation, row);

  if (recipe_->train_on == TrainOn::all) {
    if (std::ranges::any_of(messages, is_masked_reply)) {
      throw InputError("a reply is masked, but `train_on: all` would train on it. Remove one");
    }
    is_reply(messages[last]) ? drafts.add_reply(last, false) : drafts.add_whole(last);
    drafts.learn_all();
    drafts.finish(last, true);
    return row;
  }

  const std::vector<std::size_t> replies = target_replies(chat, max_length);
  if (replies.empty()) return row;
  const bool may_share = recipe_->train_on != TrainOn::each_turn;
  if (may_share && replies.back() < last) drafts.add_whole(replies.back());
  for (const std::size_t index : replies | std::views::reverse) drafts.add_reply(index, may_share);
  drafts.finish(replies.back(), false);
  if (may_share && row.examples.size() > 1) row.remarks.try_emplace(Remark::several_examples);
  return row;
}

EncodedPrompt ChatEncoder::encode_prompt(Chat chat) const {
  EncodedPrompt prompt;
  add_system_prompt(chat, prompt.remarks);
  writer_.pictures().keep_spelled_tokens_as_text(chat.conversation);
  const Json& messages = chat.conversation.messages;
  const std::size_t last = messages.size() - 1;
  const auto [text, pieces, places] = writer_.prompt(chat.conversation);
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const bool is_spare = pieces[i].kind == Piece::Kind::reasoning && pieces[i].message != last;
    if (!places[i] && !is_spare) account_for(pieces[i], messages, prompt.remarks);
  }
  prompt.ids = encode_between_seams(text, *tokenizer_).ids;
  prompt.pictures = writer_.pictures().find(prompt.ids, messages, *tokenizer_);
  note_spelled_token(messages, prompt.ids, *tokenizer_, prompt.remarks);
  return prompt;
}

void ChatEncoder::add_system_prompt(Chat& chat, Remarks& remarks) const {
  Json& messages = chat.conversation.messages;
  if (!recipe_->system_prompt) return;
  if (messages.front()["role"] == "system") {
    if (content_of(messages.front()) != *recipe_->system_prompt)
      remarks.try_emplace(Remark::own_system_prompt);
    return;
  }
  messages.insert(messages.begin(), make_message("system", *recipe_->system_prompt));
  ++chat.prompt_size;
}

std::vector<std::size_t> ChatEncoder::target_replies(const Chat& chat,
                                                     std::int64_t max_length) const {
  const Json& messages = chat.conversation.messages;
  std::vector<std::size_t> replies;
  for (std::size_t i = chat.prompt_size; i < messages.size(); ++i) {
    if (is_trained_on(messages[i])) replies.push_back(i);
  }
  if (recipe_->train_on == TrainOn::last_turn && !replies.empty()) return {replies.back()};
  // Each reply costs a render of all before it. A message is a token at the least, so one reply
  // that is further in than `max_length` messages shows that the row is too long.
  if (recipe_->too_long == TooLong::truncate_left) {
    if (std::ssize(replies) > max_length)
      replies.erase(replies.begin(), replies.end() - max_length);
    return replies;
  }
  const auto beyond = std::ranges::upper_bound(replies, static_cast<std::size_t>(max_length));
  if (beyond != replies.end()) replies.erase(beyond + 1, replies.end());
  return replies;
}

void ChatEncoder::account_for(const Piece& unwritten, const Json& messages,
                              Remarks& remarks) const {
  const std::string what = describe(unwritten, messages);
  if (recipe_->unwritten_text == UnwrittenText::drop) {
    remarks.try_emplace(Remark::text_given_up, what);
    return;
  }
  throw InputError(
      "the chat template leaves out {}. Set chat_template to one that writes it{}, or "
      "unwritten_text to drop to give it up",
      what,
      unwritten.kind == Piece::Kind::reasoning ? ", check that template_args leave thinking on"
                                               : "");
}

}  // namespace ftune
