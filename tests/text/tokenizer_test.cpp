// What test_tokenizer.py can't hold to Hugging Face: spans, streaming, threads and scale.
#include "text/tokenizer.hpp"

#include <future>
#include <string>
#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "tests/scratch.hpp"

namespace ftune {
namespace {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;
using Ids = std::vector<TokenId>;

constexpr std::string_view small_file = R"({
  "added_tokens": [{"id": 7, "content": "<s>", "special": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"Regex": " ?\\S+"}, "behavior": "Isolated"},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
  "post_processor": {"type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"<s>": {"ids": [7]}}},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "dropout": null,
    "vocab": {"a": 0, "e": 1, "Ġ": 2, "Ã": 3, "©": 4, "aa": 5, "Ġa": 6},
    "merges": ["a a", ["Ġ", "a"]]}
})";

Tokenizer load() {
  const Scratch scratch;
  scratch.write("tokenizer.json", small_file);
  scratch.write("tokenizer_config.json", R"({"bos_token": "<s>"})");
  return Tokenizer::load(scratch.path());
}

auto says(const std::string& words) { return MessageMatches(ContainsSubstring(words)); }

}  // namespace

TEST_CASE("a token's span covers all the original characters that it came from") {
  const Encoding encoding = load().encode("aa e\u0301<s> a", Tokenizer::Specials::add);
  CHECK(encoding.ids == Ids{7, 5, 2, 3, 4, 7, 6});
  CHECK(encoding.spans ==
        std::vector<Span>{{0, 0}, {0, 2}, {2, 3}, {3, 6}, {3, 6}, {6, 9}, {9, 11}});
  CHECK(load().encode("aa", Tokenizer::Specials::none).ids == Ids{5});
}

TEST_CASE("tokens are looked up both ways, and ids outside the vocabulary are nothing") {
  const Tokenizer tokenizer = load();
  CHECK(tokenizer.find("Ġa") == 6);
  CHECK(tokenizer.find("<s>") == tokenizer.bos());
  CHECK_FALSE(tokenizer.find(" a"));
  CHECK_FALSE(tokenizer.eos());
  CHECK(tokenizer.piece(6) == "Ġa");
  CHECK(tokenizer.piece(8).empty());
  CHECK(tokenizer.decode(Ids{-1, 0, 8, 1}) == "ae");
}

TEST_CASE("a stream returns each character as soon as it is whole") {
  const Tokenizer tokenizer = load();
  StreamDecoder stream(tokenizer, true);
  CHECK(stream.push(6) == " a");
  CHECK(stream.push(3).empty());
  CHECK(stream.push(7).empty());
  CHECK(stream.push(4) == "é");
  CHECK(stream.push(3).empty());
  CHECK(stream.flush() == "\uFFFD");
  CHECK(stream.push(0) == "a");
  CHECK(stream.flush().empty());
}

TEST_CASE("text that is not UTF-8 is refused with its offset") {
  const Tokenizer tokenizer = load();
  for (const char* text : {"aa\x80", "aa\xC3", "aa\xC0\xAF", "aa\xE0\x80\xAF", "aa\xED\xA0\x80",
                           "aa\xF4\x90\x80\x80", "aa\xE2\x82 "}) {
    CHECK_THROWS_MATCHES(tokenizer.encode(text, Tokenizer::Specials::none), InputError,
                         says("at offset 2"));
  }
}

TEST_CASE("a byte-level tokenizer that claims Llama's class keeps its spaces") {
  const Scratch scratch;
  scratch.write("tokenizer.json", small_file);
  scratch.write("tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizerFast"})");
  CHECK(Tokenizer::load(scratch.path()).encode("a a", Tokenizer::Specials::none).ids == Ids{0, 6});
}

TEST_CASE("several threads encode a word of half a million letters") {
  const Tokenizer tokenizer = load();
  const std::string word(500'000, 'a');
  const auto encode = [&] { return tokenizer.encode(word, Tokenizer::Specials::none).ids; };
  auto other = std::async(std::launch::async, encode);
  const Ids expected(word.size() / 2, 5);
  CHECK((encode() == expected));
  CHECK((other.get() == expected));
}

}  // namespace ftune
