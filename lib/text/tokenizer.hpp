// Text to token ids and back, as Hugging Face does it. docs/tokenizers.md says what is supported.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"
#include "text/span.hpp"

namespace ftune {

using TokenId = std::int32_t;

struct Encoding {
  std::vector<TokenId> ids;
  // The bytes of the original text that each token came from: whole characters, whitespace
  // included. Neither end ever decreases. Tokens that share a character share its bytes, and the
  // tokens that `Specials::add` puts around the text have empty spans at its two ends.
  std::vector<Span> spans;
};

// A BPE tokenizer. Its const methods may be called from several threads at once.
class Tokenizer {
 public:
  // Whether to put the model's own tokens, such as BOS, around the text. Special tokens that are
  // spelled out in the text are found either way.
  enum class Specials { none, add };

  // Reads tokenizer.json, and the files beside it that transformers lets overrule it. Throws
  // InputError if one is broken or asks for something unsupported.
  static Tokenizer load(const Path& folder);

  // The class that transformers loads this folder with. A copy of the tokenizer that has no
  // config.json beside it behaves the same only if its tokenizer_config.json names that class.
  static std::string class_in_transformers(const Path& folder);

  Tokenizer(Tokenizer&& other) noexcept;
  Tokenizer& operator=(Tokenizer&& other) noexcept;
  ~Tokenizer();

  // Throws InputError, with the offset, unless `text` is valid UTF-8.
  Encoding encode(std::string_view text, Specials specials) const;

  // Always valid UTF-8: stray bytes become U+FFFD. Ids outside the vocabulary decode to nothing,
  // because models pad their output layers beyond it.
  std::string decode(std::span<const TokenId> ids, bool skip_special = false) const;

  // The id of a token as the vocabulary spells it ("Ġthe", "<|im_end|>").
  std::optional<TokenId> find(std::string_view token) const;
  // The inverse of `find`; empty for an id outside the vocabulary.
  std::string piece(TokenId id) const;

  // Added tokens are matched whole, before the text is cut into words. Special ones are the added
  // tokens that `skip_special` drops.
  bool is_added(TokenId id) const;
  bool is_special(TokenId id) const;

  std::optional<TokenId> bos() const;
  std::optional<TokenId> eos() const;

  // The largest id, plus one.
  std::size_t size() const;

  // The named tokens as chat templates see them: "bos_token" -> "<s>".
  const std::map<std::string, std::string>& special_tokens() const;

 private:
  struct Parts;
  explicit Tokenizer(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

// Decodes a reply while it is being sampled: the parts add up to what `decode` gives for all the
// ids. The tokenizer must outlive it.
class StreamDecoder {
 public:
  explicit StreamDecoder(const Tokenizer& tokenizer, bool skip_special = false)
      : tokenizer_(&tokenizer), skip_special_(skip_special) {}

  // The text that `id` completes: whole characters, and none that a later id could change.
  std::string push(TokenId id);
  // What is still held back at the end of the reply. The decoder then starts afresh.
  std::string flush();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_;
  // Decoders treat the start of a text specially, so the ids that are held back follow a context
  // of ids whose text was already returned.
  std::vector<TokenId> window_;
  std::size_t context_ids_ = 0;
  std::size_t context_bytes_ = 0;
};

}  // namespace ftune
