#include "text/tokenizer.hpp"

#include <algorithm>
#include <utility>

#include "support/error.hpp"
#include "text/tokenizer/added_tokens.hpp"
#include "text/tokenizer/bpe.hpp"
#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/decoder.hpp"
#include "text/tokenizer/definition.hpp"
#include "text/tokenizer/normalizer.hpp"
#include "text/tokenizer/post_processor.hpp"
#include "text/tokenizer/pre_tokenizer.hpp"
#include "text/tokenizer/tokenizer_class.hpp"
#include "text/utf8.hpp"

namespace ftune {

using namespace tokenization;

namespace {

// Added tokens that take whitespace can overlap, so this is where spans are kept in order.
void append(Encoding& encoding, TokenId id, Span span) {
  const Span last = encoding.spans.empty() ? Span() : encoding.spans.back();
  encoding.ids.push_back(id);
  encoding.spans.push_back({std::max(span.begin, last.begin), std::max(span.end, last.end)});
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(Definition definition)
      : model(definition.file["model"], definition.pipeline["model"], std::move(definition.tables)),
        normalizer(definition.pipeline["normalizer"]),
        pre_tokenizer(definition.pipeline["pre_tokenizer"]),
        decoder(definition.pipeline["decoder"]),
        added(definition.added_tokens, model, normalizer),
        size(std::max(model.size(), added.size())),
        post_processor(definition.file["post_processor"], size),
        named_tokens(std::move(definition.named_tokens)) {}

  // Added tokens are found before and after normalizing; BPE gets the words that are left.
  void encode_original(std::string_view text, Encoding& encoding) const {
    for (const auto& [span, id] : added.split(text, AddedTokens::Stage::original)) {
      if (id) {
        append(encoding, *id, span);
      } else {
        encode_normalized(normalizer.apply(AlignedText(text, span)), encoding);
      }
    }
  }

  void encode_normalized(const AlignedText& text, Encoding& encoding) const {
    for (const auto& [span, id] : added.split(text.bytes(), AddedTokens::Stage::normalized)) {
      if (id) {
        append(encoding, *id, text.origin(span));
      } else {
        encode_words(pre_tokenizer.apply(text, span), encoding);
      }
    }
  }

  void encode_words(const Words& words, Encoding& encoding) const {
    for (const Span word : words.parts) {
      model.encode(slice(words.text.bytes(), word), [&](TokenId id, Span span) {
        append(encoding, id, words.text.origin({word.begin + span.begin, word.begin + span.end}));
      });
    }
  }

  std::optional<TokenId> named(const std::string& name) const {
    const auto found = named_tokens.find(name);
    return found == named_tokens.end() ? std::nullopt : added.find(found->second);
  }

  Bpe model;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  Decoder decoder;
  AddedTokens added;
  std::size_t size;
  PostProcessor post_processor;
  std::map<std::string, std::string> named_tokens;
};

std::string Tokenizer::class_in_transformers(const Path& folder) {
  const std::string name = class_name(Setting::read_optional(folder / "tokenizer_config.json"),
                                      Setting::read_model_config(folder));
  return name.empty() ? "PreTrainedTokenizerFast" : name;
}

Tokenizer Tokenizer::load(const Path& folder) {
  return Tokenizer(std::make_unique<const Parts>(read_definition(folder)));
}

Tokenizer::Tokenizer(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
Tokenizer::Tokenizer(Tokenizer&& other) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&& other) noexcept = default;
Tokenizer::~Tokenizer() = default;

Encoding Tokenizer::encode(std::string_view text, Specials specials) const {
  if (const auto offset = utf8::first_invalid(text)) {
    throw InputError("the text is not valid UTF-8: byte 0x{:02X} at offset {}. Convert it to UTF-8",
                     static_cast<unsigned char>(text[*offset]), *offset);
  }
  Encoding encoding;
  const auto add_specials = [&](std::span<const TokenId> ids, std::size_t offset) {
    if (specials == Specials::none) return;
    for (const TokenId id : ids) append(encoding, id, {offset, offset});
  };
  add_specials(parts_->post_processor.before, 0);
  parts_->encode_original(text, encoding);
  add_specials(parts_->post_processor.after, text.size());
  return encoding;
}

std::string Tokenizer::decode(std::span<const TokenId> ids, bool skip_special) const {
  std::vector<std::string> pieces;
  pieces.reserve(ids.size());
  for (const TokenId id : ids) {
    if (const auto* token = parts_->added.entry(id)) {
      if (!skip_special || !token->special) pieces.push_back(token->spelling);
    } else if (const std::string_view piece = parts_->model.piece(id); !piece.empty()) {
      pieces.emplace_back(piece);
    }
  }
  return parts_->decoder.apply(std::move(pieces));
}

std::optional<TokenId> Tokenizer::find(std::string_view token) const {
  const std::optional<TokenId> added = parts_->added.find(token);
  return added ? added : parts_->model.find(token);
}

std::string Tokenizer::piece(TokenId id) const {
  const auto* token = parts_->added.entry(id);
  return token != nullptr ? token->content : std::string(parts_->model.piece(id));
}

bool Tokenizer::is_added(TokenId id) const { return parts_->added.entry(id) != nullptr; }

bool Tokenizer::is_special(TokenId id) const {
  const auto* token = parts_->added.entry(id);
  return token != nullptr && token->special;
}

std::optional<TokenId> Tokenizer::bos() const { return parts_->named("bos_token"); }
std::optional<TokenId> Tokenizer::eos() const { return parts_->named("eos_token"); }
std::size_t Tokenizer::size() const { return parts_->size; }

const std::map<std::string, std::string>& Tokenizer::special_tokens() const {
  return parts_->named_tokens;
}

std::string StreamDecoder::push(TokenId id) {
  const std::string piece = tokenizer_->piece(id);
  if (piece.empty() || (skip_special_ && tokenizer_->is_special(id))) return "";
  window_.push_back(id);
  if (fallback_byte(piece)) return "";  // The next byte could make the whole run invalid.

  const std::string text = tokenizer_->decode(window_);
  if (text.size() <= context_bytes_ || text.ends_with(utf8::replacement)) return "";
  std::string fresh = utf8::repair(std::string_view(text).substr(context_bytes_));

  // The ids of this text become the context, unless on their own they would decode to nothing.
  const std::size_t own_bytes = tokenizer_->decode(std::span(window_).subspan(context_ids_)).size();
  if (own_bytes > 0) {
    window_.erase(window_.begin(), window_.begin() + static_cast<std::ptrdiff_t>(context_ids_));
  }
  context_ids_ = window_.size();
  context_bytes_ = own_bytes > 0 ? own_bytes : text.size();
  return fresh;
}

std::string StreamDecoder::flush() {
  const std::string text = tokenizer_->decode(std::exchange(window_, {}));
  const std::size_t shown = std::min(std::exchange(context_bytes_, 0), text.size());
  context_ids_ = 0;
  return utf8::repair(std::string_view(text).substr(shown));
}

}  // namespace ftune
