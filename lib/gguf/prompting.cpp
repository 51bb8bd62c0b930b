#include "gguf/prompting.hpp"

#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "data/columns.hpp"
#include "data/dialect.hpp"
#include "support/log.hpp"
#include "text/template_defaults.hpp"

namespace ftune::gguf {
namespace {

constexpr std::string_view kPlainText =
    "{%- for message in messages %}{{- message[\"content\"] }}{%- endfor %}";

std::string literal(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// A Jinja expression for the pattern, with a message's content as its field.
std::string filled_pattern(const std::string& pattern, const std::string& field) {
  constexpr char kMark = '\0';
  Json row{{field, std::string(1, kMark)}};
  const ColumnNames as_written;
  const std::string filled = Columns(row, as_written).fill(pattern);
  std::vector<std::string> around;
  for (std::size_t start = 0; start <= filled.size();) {
    const std::size_t end = std::min(filled.find(kMark, start), filled.size());
    around.push_back(literal(filled.substr(start, end - start)));
    start = end + 1;
  }
  return fmt::to_string(fmt::join(around, " + message[\"content\"] + "));
}

std::string pattern_lines(const std::string& pattern) {
  if (pattern.empty()) return "";
  const std::set<std::string> fields = fields_of(pattern);
  if (fields.size() > 1) {
    log::warn(
        "the prompt pattern has the fields {}, which one message can't fill, so clients must apply "
        "it themselves: {}",
        fmt::join(fields, ", "), literal(pattern));
    return "";
  }
  log::info("The file's template applies the prompt pattern, so send it only the {}",
            *fields.begin());
  return fmt::format(
      R"({{%- set ftune = namespace(worded=[]) %}}
{{%- for message in messages %}}
    {{%- if message["role"] == "user" and message["content"] is string %}}
        {{%- set ftune.worded = ftune.worded + [{{"role": "user", "content": {}}}] %}}
    {{%- else %}}
        {{%- set ftune.worded = ftune.worded + [message] %}}
    {{%- endif %}}
{{%- endfor %}}
{{%- set messages = ftune.worded %}}
)",
      filled_pattern(pattern, *fields.begin()));
}

// Unlike transformers, llama-server passes some arguments unasked, so that no default would count,
// and it leaves out `tools` where there are none.
std::string argument_lines(const std::string& source) {
  std::string lines;
  for (const char* name : {"enable_thinking", "date_string", "datetime"}) {
    if (source.find(name) != std::string::npos)
      lines += fmt::format("{{%- set {} = ftune_undefined %}}\n", name);
  }
  if (source.find("tools") != std::string::npos)
    lines += "{%- if tools is not defined %}{%- set tools = none %}{%- endif %}\n";
  return lines;
}

ChatTemplate whole_template(const Path& text_folder, const Tokenizer& tokenizer,
                            std::optional<std::string> source, const ResultSettings& settings) {
  if (!source && !settings.plain_text) {
    if (const auto own = ChatTemplate::load(text_folder, {})) source = own->source();
  }
  std::string text = pattern_lines(settings.prompt_pattern);
  if (source && !settings.plain_text) {
    text += argument_lines(*source);
    text +=
        with_defaults(*source, settings.system_prompt, settings.template_args,
                      settings.sees_images &&
                          Dialect(ChatTemplate(*source, "the chat template", {})).wants_parts());
  } else {
    const std::vector<TokenId> start = tokenizer.encode("", Tokenizer::Specials::add).ids;
    if (!start.empty() && start.front() == tokenizer.bos()) text += "{{- bos_token }}";
    text += kPlainText;
  }
  return {std::move(text),
          "the chat template",
          {.special_tokens = tokenizer.special_tokens(), .now = std::time(nullptr)}};
}

}  // namespace

Prompting::Prompting(const Path& text_folder, const Tokenizer& tokenizer,
                     const std::optional<std::string>& own_template, const ResultSettings& settings)
    : chat_template(whole_template(text_folder, tokenizer, own_template, settings)),
      sample(render({{"user", "Hello"}})),
      sample_encoding(tokenizer.encode(sample, Tokenizer::Specials::none)),
      starts_with_bos(!sample_encoding.ids.empty() &&
                      sample_encoding.ids.front() == tokenizer.bos()) {}

std::string Prompting::render(
    const std::vector<std::pair<std::string, std::string>>& messages) const {
  Conversation conversation{.messages = Json::array()};
  for (const auto& [role, content] : messages)
    conversation.messages.push_back({{"role", role}, {"content", content}});
  return chat_template.render(conversation, /*add_generation_prompt=*/true);
}

}  // namespace ftune::gguf
