// The input is a line of text, then a tokenizer.json that encodes and decodes it.
#include "text/tokenizer.hpp"

#include <cstdlib>
#include <fstream>

#include "tests/fuzz/fuzz.hpp"
#include "tests/scratch.hpp"
#include "text/utf8.hpp"

namespace ftune {

void fuzz(std::string_view input) {
  static const Scratch scratch;
  const std::string_view text = input.substr(0, input.find('\n'));
  std::ofstream(scratch.path() / "tokenizer.json") << input.substr(text.size());
  const Tokenizer tokenizer = Tokenizer::load(scratch.path());
  const Encoding encoding = tokenizer.encode(text, Tokenizer::Specials::add);
  for (const Span span : encoding.spans) {
    if (span.begin > span.end || span.end > text.size()) std::abort();
  }
  if (utf8::first_invalid(tokenizer.decode(encoding.ids))) std::abort();
}

}  // namespace ftune
