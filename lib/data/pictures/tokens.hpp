// A picture's tokens in a chat's text and in its ids.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pictures/processor.hpp"
#include "support/example.hpp"
#include "support/json.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

struct Conversation;

// A model's processor, which is read when a row first has a picture: rows of text need none of its
// files. Methods throw InputError, and may be called from several threads at once.
class PictureTokens {
 public:
  PictureTokens() = default;  // For a model that sees no pictures.
  PictureTokens(const Path& model_folder, const std::string& processor_args);

  const PictureProcessor& processor() const;
  // Whether the model sees pictures and a row has named one, whatever became of that row.
  bool was_needed() const;
  // Throws if the processor couldn't be read for that row, which is no fault of the row's.
  void check() const { was_needed(); }

  // Does nothing unless the conversation has a picture; see seams.hpp.
  void keep_spelled_tokens_as_text(Conversation& conversation) const;

  // `text` is the template's for `messages`. Each picture's token in it becomes what the processor
  // writes. That is done before tokenizing, since its line ends may merge with their neighbours.
  std::string expand(std::string text, const Json& messages) const;

  // Finds the tokens of the first pictures of `messages` in `ids`, which may end before the others.
  std::vector<Picture> find(std::span<const TokenId> ids, const Json& messages,
                            const Tokenizer& tokenizer) const;

 private:
  struct Lazy;
  std::shared_ptr<Lazy> lazy_;  // Copies share it.
};

// Leaves at most the ids from `begin` up to `end`, and less where that would cut a picture.
void keep_tokens(Example& example, std::int64_t begin, std::int64_t end);

}  // namespace ftune
