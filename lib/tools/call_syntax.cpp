#include "tools/call_syntax.hpp"

#include <algorithm>
#include <array>

#include "support/strings.hpp"
#include "tools/literals.hpp"

namespace ftune::tools {
namespace {

using Calls = std::vector<Call>;
constexpr std::size_t nowhere = std::string_view::npos;

bool holds(std::string_view text, std::string_view part) { return text.find(part) != nowhere; }

// Takes what comes before `mark` off `text`, and the mark too.
std::string_view take_until(std::string_view& text, std::string_view mark) {
  const std::string_view taken = text.substr(0, text.find(mark));
  text.remove_prefix(std::min(taken.size() + mark.size(), text.size()));
  return taken;
}

Json arguments_in(Reader& reader, Notation notation) {
  if (!reader.is_at("{")) throw Malformed("expected the arguments as an object");
  return reader.value(notation);
}

// {"name": "f", "arguments": {"a": 1}}, or a list of those. Llama says "parameters".
Calls read_json_calls(Reader& reader, const Json& /*tools*/) {
  const Json written = reader.value(Notation::json);
  Calls calls;
  for (const Json& each : written.is_array() ? written : Json::array({written})) {
    if (!each.contains("name") || !each["name"].is_string())
      throw Malformed("expected an object with a name and arguments");
    const auto& name = each["name"].get_ref<const std::string&>();
    if (Reader(name).name() != name) throw Malformed("the name is not that of a function");
    const Json arguments = each.value("arguments", each.value("parameters", Json()));
    if (!arguments.is_object() && !arguments.is_null())
      throw Malformed("expected the arguments as an object");
    calls.push_back({name, arguments.is_null() ? Json::object() : arguments});
  }
  return calls;
}

// f[ARGS]{"a": 1}, or before that a list as above.
Calls read_mistral(Reader& reader, const Json& tools) {
  if (reader.is_at("[")) return read_json_calls(reader, tools);
  Call call{reader.name()};
  if (reader.take("[CALL_ID]")) reader.name();
  reader.expect("[ARGS]");
  call.arguments = arguments_in(reader, Notation::json);
  return {call};
}

// call:f{a:1}
Calls read_gemma(Reader& reader, const Json& /*tools*/) {
  reader.expect("call:");
  Call call{reader.name()};
  call.arguments = arguments_in(reader, Notation::gemma);
  return {call};
}

// f(a=1), with others on lines of their own, or in a list.
Calls read_python(Reader& reader, const Json& /*tools*/) {
  const bool is_list = reader.take("[");
  Calls calls;
  do {
    Call& call = calls.emplace_back(reader.name());
    reader.expect("(");
    while (!reader.take(")")) {
      const std::string key = reader.name();
      reader.expect("=");
      call.arguments[key] = reader.value(Notation::python);
      if (!reader.is_at(")")) reader.expect(",");
    }
  } while (is_list ? reader.take(",") : !reader.is_at("<") && !reader.rest().empty());
  if (is_list) reader.expect("]");
  return calls;
}

void collect_types(const Json& schema, std::vector<Json>& types) {
  if (!schema.is_object()) return;
  const Json type = schema.value("type", Json());
  if (type.is_string()) types.push_back(type);
  if (type.is_array()) types.insert(types.end(), type.begin(), type.end());
  if (schema.value("nullable", Json()) == true) types.emplace_back("null");
  for (const Json& choice : schema.value("anyOf", Json::array())) collect_types(choice, types);
}

// Only the schema tells the number 7 from the text "7".
Json typed(std::string_view text, const Json& tools, const std::string& tool,
           const std::string& key) {
  std::vector<Json> types;
  for (const Json& each : tools) {
    const auto place = Json::json_pointer("/function/parameters/properties") / key;
    if (each["function"]["name"] == tool && each.contains(place)) collect_types(each[place], types);
  }
  const auto allows = [&](std::string_view type) {
    return std::ranges::count(types, Json(type)) > 0;
  };
  try {
    Reader reader(text);
    Json value = reader.value(Notation::python);
    const bool fits = !allows("string") || allows(value.type_name()) ||
                      (value.is_number_integer() && allows("integer"));
    if (trim(reader.rest()).empty() && !value.is_string() && fits) return value;
  } catch (const Malformed&) {
    return text;
  }
  return text;
}

// The tags of a function and of a parameter: what comes before the name, after it, and at the end.
struct Tags {
  std::string_view start, named, end;
};

// A value is bare text, so it ends only where its end tag is followed by what may follow one.
Call read_element(Reader& reader, const Json& tools, Tags function, Tags parameter,
                  bool is_on_own_lines) {
  reader.expect(function.start);
  Call call{reader.name()};
  reader.expect(function.named);
  while (!reader.take(function.end)) {
    reader.expect(parameter.start);
    const std::string key = reader.name();
    reader.expect(parameter.named);
    const std::string_view rest = reader.rest();
    std::size_t end = rest.find(parameter.end);
    for (; end != nowhere; end = rest.find(parameter.end, end + 1)) {
      Reader after(rest.substr(end + parameter.end.size()));
      if (after.is_at(parameter.start) || after.is_at(function.end)) break;
    }
    if (end == nowhere) throw Malformed("expected {} and then {}", parameter.end, function.end);
    reader.skip(end + parameter.end.size());
    std::string_view text = rest.substr(0, end);
    if (is_on_own_lines && text.starts_with('\n')) text.remove_prefix(1);
    if (is_on_own_lines && text.ends_with('\n')) text.remove_suffix(1);
    call.arguments[key] = typed(text, tools, call.name, key);
  }
  return call;
}

Calls read_qwen_xml(Reader& reader, const Json& tools) {
  return {read_element(reader, tools, {"<function=", ">", "</function>"},
                       {"<parameter=", ">", "</parameter>"}, /*is_on_own_lines=*/true)};
}

Calls read_atem(Reader& reader, const Json& tools) {
  Calls calls;
  do {
    calls.push_back(read_element(reader, tools, {"<atem:invoke name=\"", "\">", "</atem:invoke>"},
                                 {"<atem:parameter name=\"", "\">", "</atem:parameter>"},
                                 /*is_on_own_lines=*/false));
  } while (reader.is_at("<atem:invoke"));
  return calls;
}

constexpr auto known_syntaxes = std::to_array<Syntax>({
    {"JSON in tags", "<tool_call>", "</tool_call>", read_json_calls},
    {"Qwen3.5's XML", "<tool_call>", "</tool_call>", read_qwen_xml},
    {"Nemotron Nano 2's", "<TOOLCALL>", "</TOOLCALL>", read_json_calls},
    {"Granite 3's", "<|tool_call|>", "", read_json_calls},
    {"Mistral's", "[TOOL_CALLS]", "", read_mistral},
    {"Gemma 4's", "<|tool_call>", "<tool_call|>", read_gemma},
    {"LFM2's", "<|tool_call_start|>", "<|tool_call_end|>", read_python},
    {"Olmo 3's", "<function_calls>", "</function_calls>", read_python},
    {"Muse's", "<atem:function_calls>", "</atem:function_calls>", read_atem, true},
    {"Harmony", "", "", nullptr, true},
    {"Llama's", "", "", read_json_calls},
});

// Adds the calls that `read` finds at the start of `text`, and returns what follows them. If they
// are malformed, it is what follows the syntax's next closing.
template <typename Read>
std::string_view add_calls(std::string_view text, const Syntax& syntax, Reply& reply,
                           const Read& read) {
  try {
    Reader reader(text);
    const Calls calls = read(reader);
    if (calls.empty()) throw Malformed("expected a call");
    reader.expect(syntax.closing);
    reply.calls.insert(reply.calls.end(), calls.begin(), calls.end());
    return reader.rest();
  } catch (const Malformed& error) {
    reply.calls.push_back({.problem = error.what()});
    std::string_view rest = text;
    if (syntax.closing.empty()) rest = {};
    take_until(rest, syntax.closing);
    reply.content.append(syntax.opening).append(text.substr(0, text.size() - rest.size()));
    return rest;
  }
}

void add_body(std::string_view text, const Syntax& syntax, const Json& tools, Reply& reply) {
  const auto read = [&](Reader& reader) { return syntax.read(reader, tools); };
  if (!syntax.opening.empty()) {
    while (holds(text, syntax.opening)) {
      reply.content += take_until(text, syntax.opening);
      text = add_calls(text, syntax, reply, read);
    }
  } else if (syntax.read != nullptr) {
    // An answer may be JSON too.
    for (Reader start(text);; start = Reader(text)) {
      if (!start.take("<|python_tag|>") && !reply.calls.empty()) start.take(";");
      if (!start.is_at("{") || !holds(text, "\"name\"") || !holds(text, "\"parameters\"")) break;
      text = add_calls(start.rest(), syntax, reply, read);
    }
  }
  reply.content += text;
}

void add_messages(std::string_view text, const Syntax& syntax, const Json& tools, Reply& reply) {
  while (!text.empty()) {
    std::string_view body = take_until(text, "<|start|>assistant");
    std::string_view header = holds(body, "<|message|>") ? take_until(body, "<|message|>") : "";
    for (const std::string_view end : {"<|end|>", "<|eom|>"}) {
      if (body.ends_with(end)) body.remove_suffix(end.size());
    }
    if (syntax.read == nullptr && holds(header, "to=")) {
      take_until(header, "to=");
      add_calls(body, syntax, reply, [&](Reader& reader) -> Calls {
        Reader recipient(header);
        recipient.take("functions.");
        return {{recipient.name(), arguments_in(reader, Notation::json)}};
      });
    } else if (holds(header, "<|channel|>analysis") || trim(header) == "to=self") {
      reply.reasoning += body;
    } else {
      add_body(body, syntax, tools, reply);
    }
  }
}

}  // namespace

std::span<const Syntax> syntaxes() { return known_syntaxes; }

Reply read_reply(std::string_view text, const Syntax& syntax, const Json& tools,
                 const ThoughtTags* thought) {
  Reply reply;
  for (const ThoughtTags& tags : thought_tags) {
    if (Reader start(text); thought == nullptr && start.take(tags.opening)) {
      thought = &tags;
      text = start.rest();
    }
  }
  if (thought != nullptr) reply.reasoning = trim(take_until(text, thought->closing));
  (syntax.has_headers ? add_messages : add_body)(text, syntax, tools, reply);
  if (thought != nullptr || !reply.calls.empty()) reply.content = std::string(trim(reply.content));
  return reply;
}

}  // namespace ftune::tools
