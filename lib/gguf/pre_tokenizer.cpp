#include "gguf/pre_tokenizer.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include <fmt/format.h>

#include "support/error.hpp"

namespace ftune::gguf {
namespace {

using tokenization::Setting;
using Steps = std::vector<std::string>;  // Regular expressions, or the names of other steps.

// The patterns differ only in these parts.
std::string words(std::string_view letters, std::string_view digits, std::string_view signs) {
  return fmt::format(R"({}|{}| ?{}|\s*[\r\n]+|\s+(?!\S)|\s+)", letters, digits, signs);
}

std::map<Steps, std::string> built_in(bool ignores_merges) {
  const std::string ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string letters = ending + R"(|[^\r\n\p{L}\p{N}]?\p{L}+)";
  const std::string letters_and_marks = ending + R"(|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+)";
  const auto by_case = [](const std::string& after) {
    return fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}", R"([^\r\n\p{L}\p{N}]?)",
                       R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", after);
  };
  const std::string signs = R"([^\s\p{L}\p{N}]+[\r\n]*)";
  const std::string signs_and_slashes = R"([^\s\p{L}\p{N}]+[\r\n/]*)";
  return {
      {{"ByteLevel"}, "gpt-2"},
      {{"Digits", "ByteLevel"}, "smollm"},
      {{words(letters, R"(\p{N}{1,3})", signs)}, ignores_merges ? "llama-bpe" : "dbrx"},
      {{words(letters, R"(\p{N})", signs)}, "qwen2"},
      {{words(letters, R"(\p{N}{1})", R"([^\s\p{L}\p{N}\r\n]+)")}, "seed-coder"},
      {{words(letters_and_marks, R"(\p{N})", R"([^\s\p{L}\p{M}\p{N}]+[\r\n]*)")}, "qwen35"},
      {{words(by_case(""), R"(\p{N})", signs_and_slashes)}, "tekken"},
      {{words(by_case(ending + "?"), R"(\p{N}{1,3})", signs_and_slashes)}, "gpt-4o"},
  };
}

// Some files have the characters themselves in their patterns.
std::string with_escapes(const std::string& pattern) {
  std::string escaped;
  for (const char letter : pattern) {
    if (letter == '\r' || letter == '\n') {
      escaped += letter == '\r' ? "\\r" : "\\n";
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

std::string type_of(const Setting& step) { return step["type"].string(); }

// Those that change nothing are left out.
Steps cutting_steps(const std::vector<Setting>& pre_tokenizers) {
  Steps steps;
  for (const Setting& step : pre_tokenizers) {
    const std::string type = type_of(step);
    const std::string behavior = step["behavior"].string_or("");
    const bool keeps_matches =
        behavior == "Isolated" || (behavior == "Removed" && step["invert"].flag_or(false));
    if (type == "Split" && keeps_matches && step["pattern"]["Regex"]) {
      steps.push_back(with_escapes(step["pattern"]["Regex"].string()));
    } else if ((type == "ByteLevel" && step["add_prefix_space"].flag_or(true)) ||
               (type == "Digits" && !step["individual_digits"].flag_or(false))) {
      steps.push_back(type + ", but otherwise");
    } else if (type != "ByteLevel" || step["use_regex"].flag_or(true)) {
      steps.push_back(type);
    }
  }
  return steps;
}

// Whether all that it does is to spell spaces as SentencePiece does. Gemma's splits at spaces, of
// which none is left by then.
bool only_spells_spaces(const Setting& step) {
  const std::string type = type_of(step);
  if (type == "Replace" || type == "Split") return step["pattern"]["String"].string_or("") == " ";
  return type == "Prepend" || (type == "Metaspace" && !step["split"].flag_or(true));
}

}  // namespace

std::optional<std::string> pre_tokenizer_name(const tokenization::Definition& definition) {
  const Setting& pipeline = definition.pipeline;
  const std::vector<Setting> normalizers = pipeline["normalizer"].steps("normalizers");
  const std::vector<Setting> pre_tokenizers = pipeline["pre_tokenizer"].steps("pretokenizers");
  if (pipeline["model"]["byte_fallback"].flag_or(false) &&
      std::ranges::all_of(normalizers, only_spells_spaces) &&
      std::ranges::all_of(pre_tokenizers, only_spells_spaces))
    return std::nullopt;

  // llama.cpp leaves NFC out, but nearly all text is in that form already.
  const bool keeps_text =
      std::ranges::all_of(normalizers, [](const Setting& step) { return type_of(step) == "NFC"; });
  const bool is_byte_level = std::ranges::count(pre_tokenizers, "ByteLevel", type_of) == 1;
  const auto known = built_in(pipeline["model"]["ignore_merges"].flag_or(false));
  const auto found = known.find(cutting_steps(pre_tokenizers));
  if (keeps_text && is_byte_level && found != known.end()) return found->second;
  throw InputError(
      "--to: this tokenizer's {} is none of those that ftune knows llama.cpp to have, so a GGUF "
      "file would give other ids. Export the model to a folder, with --merge",
      keeps_text ? "pre_tokenizer" : "normalizer");
}

}  // namespace ftune::gguf
