#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/tokenizer/aligned_text.hpp"
#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// The parts of a text that BPE encodes one by one. None is empty.
struct Words {
  AlignedText text;
  std::vector<Span> parts;
};

// Cuts text into words, spelled as in the vocabulary: the "pre_tokenizer" of tokenizer.json.
class PreTokenizer {
 public:
  explicit PreTokenizer(const Setting& setting);

  // The words in `part` of `text`, which is not empty.
  Words apply(const AlignedText& text, Span part) const;

 private:
  std::vector<std::function<void(Words&)>> steps_;
};

// SentencePiece's mark for a space, as a pre-tokenizer and its decoder both describe it.
struct Metaspace {
  // Which words get a mark in front, if they have none.
  enum class Prepend { always, first, never };

  explicit Metaspace(const Setting& setting);

  std::string mark;
  Prepend prepend = Prepend::always;
};

}  // namespace ftune::tokenization
