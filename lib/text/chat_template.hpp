// A model's own Jinja chat template, rendered byte for byte as transformers renders it.
#pragma once

#include <ctime>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/error.hpp"
#include "support/files.hpp"
#include "support/json.hpp"
#include "text/span.hpp"

namespace ftune {

struct Conversation {
  Json messages;
  Json tools;      // Null if there are none.
  Json arguments;  // Null, or an object whose entries overrule those of the template's context.
};

// What a template sees besides the conversation.
struct TemplateContext {
  std::map<std::string, std::string> special_tokens;  // "bos_token" -> "<s>"
  Json arguments;       // Null, or an object such as {"enable_thinking": false}.
  std::time_t now = 0;  // What `strftime_now` sees, in UTC, so that a run can pin it.
};

struct RenderedReply {
  std::string text;  // Of the finished conversation.
  // From where the model would start generating, through the text that closes the turn. Empty only
  // for a message that the template leaves out.
  Span turn;
  // What generation would be given, with which `text` need not start. Nothing if no reply was due.
  std::optional<std::string> prompt;
};

// A render was stopped for taking too long.
class RunawayTemplate : public InputError {
 public:
  using InputError::InputError;
};

// Every mistake, whether in the template or raised by it, is an InputError that names `origin` and
// the line. The const methods may be called from several threads at once.
class ChatTemplate {
 public:
  ChatTemplate(std::string source, std::string origin, TemplateContext context);
  ChatTemplate(ChatTemplate&& other) noexcept;
  ChatTemplate& operator=(ChatTemplate&& other) noexcept;
  ~ChatTemplate();

  // From chat_template.jinja, else from tokenizer_config.json; nothing if the model has none.
  static std::optional<ChatTemplate> load(const Path& model_folder, TemplateContext context);

  const std::string& source() const;
  const Json& arguments() const;  // Those of its context.

  std::string render(const Conversation& conversation, bool add_generation_prompt) const;

  // Finds the assistant's last message in `render(conversation, false)`. Throws InputError rather
  // than guess.
  RenderedReply render_last_reply(const Conversation& conversation) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ftune
