#pragma once

#include <array>
#include <optional>
#include <string>

#include "data/thought.hpp"
#include "support/json.hpp"
#include "text/chat_template.hpp"

namespace ftune {

inline constexpr std::array thinking_switches{"enable_thinking", "thinking"};

// The template's variable that turns thinking on and off.
struct ThinkingSwitch {
  std::string name;
  bool is_on;  // If nobody sets it.
};

// The form in which a template wants a call's arguments and a reply's reasoning. No file says so:
// it is learnt by rendering a few small conversations.
class Dialect {
 public:
  explicit Dialect(const ChatTemplate& chat_template);

  bool writes_reasoning() const { return reasoning_ != Reasoning::unwritten; }
  // Whether it writes content only as a list of parts, as SmolVLM's does.
  bool wants_parts() const { return wants_parts_; }
  // Nothing if there is none, or if the template's own arguments have set it.
  const std::optional<ThinkingSwitch>& thinking_switch() const { return switch_; }

  // Brings a message from `read_messages` into that form.
  void adapt(Json& message) const;

 private:
  enum class Reasoning { unwritten, in_field, in_part, in_tags };

  void find_reasoning(const ChatTemplate& chat_template);
  void put_reasoning(Json& reply, const std::string& reasoning) const;

  bool wants_argument_text_ = false;
  bool wants_parts_ = false;
  std::optional<ThinkingSwitch> switch_;
  Reasoning reasoning_ = Reasoning::unwritten;
  std::string field_;
  const ThoughtTags* tags_ = nullptr;  // Those that the template speaks of.
  bool opens_thought_ = false;         // Whether it writes the first before a reply's content.
  bool takes_thought_ = false;         // Whether content with both comes out with exactly one pair.
};

}  // namespace ftune
