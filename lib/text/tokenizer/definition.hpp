#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"
#include "text/tokenizer/added_tokens.hpp"
#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// A folder's tokenizer as transformers' AutoTokenizer sees it: tokenizer.json, with the changes
// that the tokenizer's class and the files beside it make.
struct Definition {
  Setting file;      // tokenizer.json, without its tables.
  Setting pipeline;  // In the same layout: the normalizer, pre-tokenizer, BPE options and decoder.
  Tables tables;
  std::vector<AddedToken> added_tokens;
  std::map<std::string, std::string> named_tokens;
};

Definition read_definition(const Path& folder);

// Phi-3's added tokens take the whitespace after them, all but these.
inline constexpr std::array<std::string_view, 3> kUnstrippedInPhi3{"<unk>", "<s>", "<|endoftext|>"};
bool strips_as_phi3(const Definition& definition);

}  // namespace ftune::tokenization
