#include "gguf/modelfile.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "support/error.hpp"
#include "support/log.hpp"
#include "text/jinja/characters.hpp"

namespace ftune::gguf {
namespace {

using Messages = std::vector<std::pair<std::string, std::string>>;

// They stand in for what is said, and no template has them.
constexpr const char* kSystem = "ftune0system";
constexpr const char* kUser = "ftune0user";
constexpr const char* kReply = "ftune0reply";

// A Modelfile has no escapes, and its parser drops what can't be printed.
bool survives_quoting(std::string_view text) {
  return text.find('"') == std::string_view::npos &&
         std::ranges::all_of(jinja::characters(text), [](std::string_view character) {
           return character == "\n" || jinja::is_printable(character);
         });
}

// What makes a Go template write `text`.
std::string go_text(std::string_view text) {
  if (survives_quoting(text) && text.find('{') == std::string_view::npos) return std::string(text);
  std::string escaped;
  for (const std::string_view character : jinja::characters(text)) {
    if (character == "\n") {
      escaped += "\\n";
    } else if (character != "\\" && survives_quoting(character)) {
      escaped += character;
    } else {
      for (const unsigned char byte : character) escaped += fmt::format("\\x{:02x}", byte);
    }
  }
  return fmt::format("{{{{ \"{}\" }}}}", escaped);
}

std::vector<std::string> split(std::string_view text, std::string_view mark) {
  std::vector<std::string> parts;
  for (std::size_t end = 0; end != std::string_view::npos;) {
    end = text.find(mark);
    parts.emplace_back(text.substr(0, end));
    if (end != std::string_view::npos) text.remove_prefix(end + mark.size());
  }
  return parts;
}

// `text`, with `action` for each `mark` in it.
std::string go_text(std::string_view text, std::string_view mark, std::string_view action) {
  std::string joined;
  for (bool first = true; const std::string& part : split(text, mark)) {
    if (!std::exchange(first, false)) joined += action;
    joined += go_text(part);
  }
  return joined;
}

// A chat's prompt is its opening, then the earlier exchanges, and then the last question. Each part
// here has marks for what is said, and the last two begin at the user's words.
struct ChatParts {
  std::string opening;
  std::optional<std::string> opening_with_system;
  std::string question;
  std::string before_reply;
  std::string after_reply;
};

std::optional<std::string> try_to_render(const Prompting& prompting, const Messages& messages) {
  try {
    return prompting.render(messages);
  } catch (const InputError&) {
    return std::nullopt;  // Some templates allow no system message.
  }
}

// The parts are found by rendering made-up chats.
ChatParts parts_of(const Prompting& prompting) {
  const std::string first = prompting.render({{"user", kUser}});
  const std::size_t start = std::min(first.find(kUser), first.size());
  ChatParts parts{.opening = first.substr(0, start), .question = first.substr(start)};
  if (const auto text = try_to_render(prompting, {{"system", kSystem}, {"user", kUser}}))
    parts.opening_with_system = text->substr(0, text->find(kUser));

  const std::string second =
      try_to_render(prompting, {{"user", kUser}, {"assistant", kReply}, {"user", kUser}})
          .value_or("");
  const std::vector<std::string> halves = split(second, kReply);
  if (halves.size() == 2) {
    parts.before_reply = halves[0].substr(std::min(halves[0].find(kUser), halves[0].size()));
    parts.after_reply = halves[1].substr(0, halves[1].find(kUser));
  }
  return parts;
}

void check(const ChatParts& parts, const Prompting& prompting) {
  const auto gives = [&](Messages messages, const std::string& opening) {
    std::string text = opening;
    for (int exchange = 0; exchange < 2; ++exchange) {
      messages.insert(messages.end(), {{"user", kUser}, {"assistant", kReply}});
      text += parts.before_reply + kReply + parts.after_reply;
    }
    messages.emplace_back("user", kUser);
    return try_to_render(prompting, messages) == text + parts.question;
  };
  const std::optional<std::string>& with_system = parts.opening_with_system;
  if (gives({}, parts.opening) && (!with_system || gives({{"system", kSystem}}, *with_system)))
    return;
  log::warn(
      "the Modelfile's template has the run's wording for a chat's first prompt, but not for later "
      "ones, where this chat template does more than repeat itself");
}

std::string go_template(const Prompting& prompting, std::string_view added_start) {
  const ChatParts parts = parts_of(prompting);
  check(parts, prompting);
  const auto opening = [&](std::string_view text) {
    if (text.starts_with(added_start)) text.remove_prefix(added_start.size());
    return go_text(text, kSystem, "{{ .System }}");
  };
  const auto said = [](const std::string& text) { return go_text(text, kUser, "{{ .Content }}"); };
  return fmt::format(
      "{{{{ if .System }}}}{}{{{{ else }}}}{}{{{{ end }}}}"
      "{{{{ range $i, $_ := .Messages }}}}{{{{ $last := eq (len (slice $.Messages $i)) 1 }}}}"
      "{{{{ if eq .Role \"assistant\" }}}}{{{{ .Content }}}}{{{{ if not $last }}}}{}{{{{ end }}}}"
      "{{{{ else if eq .Role \"system\" }}}}{{{{ else if $last }}}}{}{{{{ else }}}}{}{{{{ end }}}}"
      "{{{{ end }}}}",
      opening(parts.opening_with_system.value_or(parts.opening)), opening(parts.opening),
      go_text(parts.after_reply), said(parts.question), said(parts.before_reply));
}

}  // namespace

std::string Modelfile::text(const Prompting& prompting) const {
  const auto fits_a_line = [](const std::string& text) {
    return survives_quoting(text) && text.find('\n') == std::string::npos;
  };
  // Ollama takes the name for a pattern.
  if (!fits_a_line(gguf_name) || gguf_name.find_first_of("*?[\\") != std::string::npos) {
    throw InputError("--to: a Modelfile can't name the file {}. Leave out quotes, *, ?, [ and \\",
                     gguf_name);
  }
  std::string lines = fmt::format("FROM \"./{}\"\nTEMPLATE \"\"\"{}\"\"\"\n", gguf_name,
                                  go_template(prompting, added_start));
  // The template has it too, but for a few families Ollama has a template that can't be replaced.
  if (!system_prompt.empty() && survives_quoting(system_prompt))
    lines += fmt::format("SYSTEM \"\"\"{}\"\"\"\n", system_prompt);
  for (const std::string& stop : stops) {
    if (!stop.empty() && fits_a_line(stop)) lines += fmt::format("PARAMETER stop \"{}\"\n", stop);
  }
  if (context_length) lines += fmt::format("PARAMETER num_ctx {}\n", *context_length);
  return lines + "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n";
}

}  // namespace ftune::gguf
