// What test_tokenizer.py can't hold to Hugging Face: refusals, streaming, threads and scale.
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

// The small tokenizer, with the first `from` in its file changed to `to`.
Tokenizer load(std::string_view from = "", std::string_view to = "") {
  std::string file(small_file);
  file.replace(file.find(from), from.size(), to);
  const Scratch scratch;
  scratch.write("tokenizer.json", file);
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

TEST_CASE("a file that is broken or unsupported is refused with the place in it") {
  struct Case {
    const char* from;
    const char* to;
    const char* message;
  };
  const std::vector<Case> cases{
      {R"("NFC"})", R"("NFC")", "not valid JSON"},
      {R"("NFC")", R"("Precompiled")", R"(normalizer.type is "Precompiled", which is not)"},
      {R"("NFC")", "3", "normalizer.type is 3; expected a string"},
      {R"("Split")", R"("Whitespace")", R"(pretokenizers[0].type is "Whitespace")"},
      {"pretokenizers", "steps", "pre_tokenizer.pretokenizers is missing"},
      {"Isolated", "Apart", R"(behavior is "Apart")"},
      {R"(\\S+)", R"(\\b)", R"(without \b)"},
      {R"(\\S+)", "[a-z&&b]", "without &&"},
      {R"(\\S+)", "a{1,3}+", "without {1,3}+"},
      {R"(\\S+)", "(?m:.)", "without (?m"},
      {R"(\\S+)", "(a", "missing closing parenthesis"},
      {"TemplateProcessing", "BertProcessing", R"(post_processor.type is "BertProcessing")"},
      {"[7]", "[8]", "ids[0] is outside the vocabulary"},
      {R"(, {"Sequence": {"id": "A"}})", "", "holds the text once"},
      {R"({"type": "ByteLevel"})", R"({"type": "CTC"})", R"(decoder.type is "CTC")"},
      {"BPE", "Unigram", R"(model.type is "Unigram")"},
      {"null", "0.1", "model.dropout is 0.1"},
      {"null", R"(null, "end_of_word_suffix": "</w>")", "model.end_of_word_suffix is"},
      {"null", R"(null, "unk_token": "?")", R"(model.unk_token "?" is not in model.vocab)"},
      {R"("e": 1)", R"("e": -1)", "model.vocab.e is not a token id"},
      {R"("e": 1)", R"("e": 0)", R"(model.vocab.e has the id of "a")"},
      {R"("e": 1)", R"("e": 99999999999)", "model.vocab.e is 99999999999"},
      {"vocab", "words", "model.vocab holds no tokens"},
      {"a a", "a e", R"(model.merges needs "ae" at index 0)"},
      {R"(["Ġ", "a"])", R"(["Ġ"])", "model.merges[1] is not a pair"},
  };
  for (const Case& change : cases) {
    CAPTURE(change.to);
    CHECK_THROWS_MATCHES(
        load(change.from, change.to), InputError,
        MessageMatches(ContainsSubstring("tokenizer.json:") && ContainsSubstring(change.message)));
  }
}

TEST_CASE("the files beside tokenizer.json are checked too") {
  const Scratch scratch;
  CHECK_THROWS_MATCHES(Tokenizer::load(scratch.path()), InputError,
                       says("tokenizer.json: can't read it"));
  scratch.write("tokenizer.json", small_file);
  scratch.write("tokenizer_config.json", R"({"eos_token": 2})");
  CHECK_THROWS_MATCHES(Tokenizer::load(scratch.path()), InputError,
                       says("tokenizer_config.json: eos_token is 2"));
  scratch.write("tokenizer_config.json", R"({"split_special_tokens": true})");
  CHECK_THROWS_MATCHES(Tokenizer::load(scratch.path()), InputError,
                       says("split_special_tokens is true"));
}

TEST_CASE("a byte-level tokenizer that claims Llama's class keeps its spaces") {
  const Scratch scratch;
  scratch.write("tokenizer.json", small_file);
  scratch.write("tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizerFast"})");
  CHECK(Tokenizer::load(scratch.path()).encode("a a", Tokenizer::Specials::none).ids == Ids{0, 6});
}

TEST_CASE("a pattern that backtracks without end is stopped") {
  CHECK_THROWS_MATCHES(
      load(R"(\\S+)", R"((a|aa)+\\d)").encode(std::string(200, 'a'), Tokenizer::Specials::none),
      InputError, says("gave up"));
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
