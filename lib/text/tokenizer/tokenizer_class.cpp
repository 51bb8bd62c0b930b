#include "text/tokenizer/tokenizer_class.hpp"

#include <string>
#include <string_view>

#include <fmt/format.h>

namespace ftune::tokenization {
namespace {

std::string gpt2(const Setting& config) {
  return fmt::format(R"({{
    "pre_tokenizer": {{"type": "ByteLevel", "add_prefix_space": {}}},
    "decoder": {{"type": "ByteLevel"}},
    "named_tokens": {{
      "bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"}}
  }})",
                     config["add_prefix_space"].flag_or(false));
}

constexpr std::string_view kWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|)"
    R"( ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)";
// Combining marks count as letters.
constexpr std::string_view kWordsWithMarks =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}|)"
    R"( ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)";

std::string qwen(const Setting& config, std::string_view words) {
  return fmt::format(R"({{
    "normalizer": {{"type": "NFC"}},
    "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
      {{"type": "Split", "pattern": {{"Regex": "{}"}}, "behavior": "Isolated"}},
      {{"type": "ByteLevel", "add_prefix_space": {}, "use_regex": false}}]}},
    "decoder": {{"type": "ByteLevel"}},
    "named_tokens": {{
      "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "unk_token": "<|endoftext|>"}},
    "resets_special_tokens": true
  }})",
                     words, config["add_prefix_space"].flag_or(false));
}

std::string llama(const Setting& config) {
  const bool prefix = config["add_prefix_space"].flag_or(true);
  const std::string_view scheme = config["legacy"].flag_or(false) ? "always" : "first";
  return fmt::format(R"({{
    "pre_tokenizer": {{
      "type": "Metaspace", "replacement": "▁", "prepend_scheme": "{}", "split": false}},
    "model": {{"byte_fallback": true}},
    "decoder": {{"type": "Sequence", "decoders": [
      {{"type": "Replace", "pattern": {{"String": "▁"}}, "content": " "}},
      {{"type": "ByteFallback"}},
      {{"type": "Fuse"}},
      {{"type": "Strip", "content": " ", "start": {}, "stop": 0}}]}},
    "named_tokens": {{"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}}
  }})",
                     prefix ? scheme : "never", prefix ? 1 : 0);
}

constexpr std::string_view gemma = R"({
  "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
  "model": {"byte_fallback": true, "fuse_unk": true, "unk_token": "<unk>"},
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"}]},
  "named_tokens": {"bos_token": "<bos>", "eos_token": "<eos>", "mask_token": "<mask>",
                   "pad_token": "<pad>", "unk_token": "<unk>"}
})";

}  // namespace

// The model's type can overrule the class that the files name, or stand in for it.
std::string class_name(const Setting& config, const Setting& model_config) {
  const std::string type = model_config["model_type"].string_or("");
  for (const char* as_it_is : {"granite", "ministral", "mistral", "mixtral", "olmo3", "phi3"}) {
    if (type.starts_with(as_it_is)) return "";
  }
  if (type == "nemotron") return "";
  if (type == "qwen2") return "Qwen2Tokenizer";
  if (type.starts_with("qwen3_5")) return "Qwen3_5Tokenizer";

  std::string_view usual;
  if (type == "qwen2_moe" || type == "qwen3" || type == "qwen3_moe" || type == "qwen3_vl")
    usual = "Qwen2Tokenizer";
  if (type.starts_with("qwen4")) usual = "Qwen3_5Tokenizer";
  if (type.starts_with("gemma")) usual = "GemmaTokenizer";
  return config["tokenizer_class"].string_or(model_config["tokenizer_class"].string_or(usual));
}

Setting class_pipeline(const Setting& file, const Setting& config, const Setting& model_config) {
  std::string name = class_name(config, model_config);
  if (name.ends_with("Fast")) name.erase(name.rfind("Fast"));

  if (name == "GPT2Tokenizer" || name == "CodeGenTokenizer")
    return Setting::parse(gpt2(config), name);
  if (name == "Qwen2Tokenizer") return Setting::parse(qwen(config, kWords), name);
  if (name == "Qwen3_5Tokenizer") return Setting::parse(qwen(config, kWordsWithMarks), name);
  if (name == "GemmaTokenizer") return Setting::parse(gemma, name);
  // Some byte-level tokenizers claim this class, whose pipeline would lose all their spaces.
  // transformers spares those that it knows by name.
  if (name == "LlamaTokenizer" && file["model"]["byte_fallback"].flag_or(false)) {
    return Setting::parse(llama(config), name);
  }
  return {};
}

}  // namespace ftune::tokenization
