// The input is three lines: a text, a tokenizer.json that encodes and decodes it, and perhaps a
// tokenizer_config.json.
#include "text/tokenizer.hpp"

#include "data/files/reader.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/scratch.hpp"
#include "text/utf8.hpp"

namespace ftune::fuzz {

void tokenizer(std::string_view input) {
  static const Scratch scratch;
  TextCursor lines{input};
  const std::string_view text = lines.take_line();
  overwrite(scratch.path() / "tokenizer.json", lines.take_line());
  overwrite(scratch.path() / "tokenizer_config.json", lines.rest.empty() ? "{}" : lines.rest);
  const Tokenizer loaded = Tokenizer::load(scratch.path());
  const Encoding encoding = loaded.encode(text, Tokenizer::Specials::add);
  require(encoding.ids.size() == encoding.spans.size(), "each token has a span");
  Span last;
  for (const Span span : encoding.spans) {
    require(span.begin <= span.end && span.end <= text.size(), "a span lies in the text");
    require(last.begin <= span.begin && last.end <= span.end, "spans are in order");
    last = span;
  }
  require(!utf8::first_invalid(loaded.decode(encoding.ids)), "decoded text is UTF-8");
  StreamDecoder stream(loaded);
  for (const TokenId id : encoding.ids) {
    require(!utf8::first_invalid(stream.push(id)), "a stream gives whole characters");
  }
  stream.flush();
}

}  // namespace ftune::fuzz
