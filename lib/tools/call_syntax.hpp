// The ways in which families of models write their calls.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/thought.hpp"
#include "support/json.hpp"

namespace ftune::tools {

class Reader;

struct Call {
  std::string name;
  Json arguments = Json::object();
  std::string problem;  // Why it is malformed, if it is. Then it has nothing else.
};

struct Reply {
  std::string reasoning;
  std::string content;  // With the text of malformed calls.
  std::vector<Call> calls;
};

struct Syntax {
  std::string_view name;
  // What stands around calls. Without an opening, they start the reply or have a header.
  std::string_view opening;
  std::string_view closing;
  // Reads what is between. `tools` has the types of arguments that are written as bare text.
  std::vector<Call> (*read)(Reader&, const Json& tools);
  // Whether a reply is several messages, each with a header that names a channel or a recipient.
  bool has_headers = false;
};

std::span<const Syntax> syntaxes();

// `text` has its special tokens, but not the one that stopped it. `thought` is that which the
// prompt left open, or null. Calls within reasoning are none.
Reply read_reply(std::string_view text, const Syntax& syntax, const Json& tools,
                 const ThoughtTags* thought);

}  // namespace ftune::tools
