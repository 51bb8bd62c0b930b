#pragma once

#include <string>

#include "support/json.hpp"
#include "text/chat_template.hpp"

namespace ftune {

// The form in which a template wants a call's arguments and a reply's reasoning. No file says so:
// it is learnt by rendering a few small conversations.
class Dialect {
 public:
  explicit Dialect(const ChatTemplate& chat_template);

  bool writes_reasoning() const { return reasoning_ != Reasoning::unwritten; }

  // Brings a message from `read_messages` into that form.
  void adapt(Json& message) const;

 private:
  enum class Reasoning { unwritten, in_field, in_part, in_tags };

  void put_reasoning(Json& reply, const std::string& reasoning) const;

  bool wants_argument_text_ = false;
  Reasoning reasoning_ = Reasoning::unwritten;
  std::string field_;
  bool opens_block_ = false;  // Whether it writes <think> before a reply's content.
  bool takes_block_ = false;  // Whether content with a whole block comes out with exactly one.
};

// The reasoning in a message from `read_messages`, from its field or its <think> block, trimmed.
std::string reasoning_of(const Json& message);

}  // namespace ftune
