// tokenizer_probe FOLDER: reads a JSON list of texts to encode and lists of ids to decode, and
// writes what the folder's tokenizer makes of them. For test_tokenizer.py.
#include <iostream>
#include <string>
#include <vector>

#include "support/error.hpp"
#include "support/json.hpp"
#include "text/tokenizer.hpp"

namespace ftune {
namespace {

Json summary(const Tokenizer& tokenizer) {
  Json added = Json::array();
  for (TokenId id = 0; static_cast<std::size_t>(id) < tokenizer.size(); ++id) {
    if (tokenizer.is_added(id))
      added.push_back({id, tokenizer.piece(id), tokenizer.is_special(id)});
  }
  return {{"size", tokenizer.size()},
          {"bos", tokenizer.bos().value_or(-1)},
          {"eos", tokenizer.eos().value_or(-1)},
          {"named", tokenizer.special_tokens()},
          {"added", added}};
}

Json encode(const Tokenizer& tokenizer, const std::string& text) {
  const Encoding encoding = tokenizer.encode(text, Tokenizer::Specials::add);
  std::vector<std::size_t> ends;
  for (const Span span : encoding.spans) ends.insert(ends.end(), {span.begin, span.end});
  return {{"ids", encoding.ids}, {"ends", ends}};
}

Json decode(const Tokenizer& tokenizer, const std::vector<TokenId>& ids) {
  Json results = Json::array();
  for (const bool skip_special : {false, true}) {
    StreamDecoder stream(tokenizer, skip_special);
    std::string streamed;
    for (const TokenId id : ids) streamed += stream.push(id);
    results.push_back(tokenizer.decode(ids, skip_special));
    results.push_back(streamed + stream.flush());
  }
  return results;
}

}  // namespace
}  // namespace ftune

int main(int count, char** arguments) try {
  using namespace ftune;
  if (count != 2) throw InputError("usage: tokenizer_probe FOLDER");
  std::ios::sync_with_stdio(false);
  const Tokenizer tokenizer = Tokenizer::load(arguments[1]);
  std::cout << summary(tokenizer) << '\n';
  for (const Json& request : Json::parse(std::cin)) {
    const Json reply = request.is_string() ? encode(tokenizer, request.get<std::string>())
                                           : decode(tokenizer, request.get<std::vector<TokenId>>());
    std::cout << reply.dump() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
