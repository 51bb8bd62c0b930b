#pragma once

#include "text/tokenizer/aligned_text.hpp"

namespace ftune::tokenization {

enum class NormalForm { nfc, nfd, nfkc, nfkd };

// Puts `text` in a normal form of Unicode 9, the version that Hugging Face normalizes with.
void put_in_form(AlignedText& text, NormalForm form);

}  // namespace ftune::tokenization
