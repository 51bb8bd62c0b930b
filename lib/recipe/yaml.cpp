#include "recipe/yaml.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include "recipe/encoding.hpp"
#include "recipe/variables.hpp"
#include "support/error.hpp"
#include "text/utf8.hpp"

namespace ftune::recipe {
namespace {

// Names the place of a line, counted from 0.
using PlaceOfLine = std::function<std::string(int)>;

// Text that is copied from a web page may have no-break spaces where YAML needs plain ones.
void refuse_no_break_space(std::string_view line, std::string_view place) {
  line.remove_prefix(std::min(line.find_first_not_of(" -"), line.size()));
  if (line.starts_with("\u00a0") || line.find(":\u00a0") != std::string_view::npos) {
    throw InputError("{}: there is a no-break space (U+00A0) here; type a plain space", place);
  }
}

// yaml-cpp reads the escapes \_ and \N, which PyYAML writes, as one byte of Latin-1 each.
std::string with_whole_escapes(std::string_view text) {
  std::string whole;
  while (const std::optional<std::size_t> stray = utf8::first_invalid(text)) {
    const auto byte = static_cast<unsigned char>(text[*stray]);
    if (byte != 0xA0 && byte != 0x85) break;
    whole.append(text.substr(0, *stray)).append(utf8::encode(byte));
    text.remove_prefix(*stray + 1);
  }
  return whole.append(text);
}

std::size_t size_in_memory(const Value& value) {
  std::size_t size = sizeof value + value.text.size() + value.key.size() + value.place.size();
  for (const Value& child : value.children) size += size_in_memory(child);
  return size;
}

// Replaces a map's `<<` entry by those entries of the maps it names that the map lacks.
void merge_into(Value& map) {
  const auto entry = std::ranges::find(map.children, "<<", &Value::key);
  if (entry == map.children.end()) return;
  const std::vector<Value> sources = entry->is_list() ? entry->children : std::vector{*entry};
  map.children.erase(entry);
  for (const Value& source : sources) {
    if (!source.is_map()) {
      throw InputError("{}: << is {}; expected a map, as in <<: *name", source.place,
                       shown(source));
    }
    for (const Value& child : source.children) {
      if (map.find(child.key) == nullptr) map.children.push_back(child);
    }
  }
}

// Builds the tree from the parser's events: yaml-cpp's own nodes hide repeated keys, and can't
// tell `lora:` from `lora: null`.
class TreeBuilder final : public YAML::EventHandler {
 public:
  TreeBuilder(std::string_view text, PlaceOfLine place, Origin origin)
      : text_(text), place_(std::move(place)), origin_(origin) {}

  Value take_root() { return std::move(root_); }
  int last_line() const { return last_line_; }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // The parser makes endless empty documents of a stray comma.
    if (std::exchange(document_start_, mark.pos) == mark.pos) {
      throw YAML::ParserException(mark, "unexpected character");
    }
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    // The mark of a value that was left out is that of whatever follows it.
    const std::string_view rest = text_.substr(std::min<std::size_t>(mark.pos, text_.size()));
    const std::string_view word = rest.substr(0, rest.find_first_of(" \t\n,]}"));
    const bool spelled = word == "~" || word == "null" || word == "Null" || word == "NULL";
    add({.text = std::string(spelled ? word : ""), .place = place_(mark.line)}, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchored_.find(anchor);
    if (found == anchored_.end()) {
      throw InputError("{}: this alias is inside the value that it names; write the value out",
                       place_(mark.line));
    }
    count_copy(found->second);
    add(found->second, YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    check_tag(mark, tag);
    last_line_ = mark.line;
    Value value = plain_scalar(with_whole_escapes(text), place_(mark.line), origin_);
    value.quoted = tag == "!" || tag.ends_with(":str");
    if (!value.quoted) refuse_no_break_space(text, value.place);
    add(std::move(value), anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Value::Kind::list, mark, tag, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Value::Kind::map, mark, tag, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Collection {
    Value value;
    YAML::anchor_t anchor;
    std::optional<Value> key;  // One that waits for its value.
  };

  void count_copy(const Value& value) {
    constexpr std::size_t most_copied_bytes = 16 << 20;
    copied_bytes_ += size_in_memory(value);
    if (copied_bytes_ > most_copied_bytes) {
      throw InputError("{}: aliases make the recipe too large; use fewer", value.place);
    }
  }

  void check_tag(const YAML::Mark& mark, const std::string& tag) const {
    constexpr std::string_view standard = "tag:yaml.org,2002:";
    if (tag.size() <= 1) return;
    for (const char* type : {"str", "int", "float", "bool", "null", "seq", "map"}) {
      if (tag == std::string(standard) + type) return;
    }
    throw InputError(
        "{}: the tag {} is not supported; write the value itself, in quotes if it is "
        "text",
        place_(mark.line), tag);
  }

  void open(Value::Kind kind, const YAML::Mark& mark, const std::string& tag,
            YAML::anchor_t anchor) {
    constexpr std::size_t deepest = 100;
    if (open_.size() == deepest) {
      throw InputError("{}: the recipe is nested more than {} deep", place_(mark.line), deepest);
    }
    check_tag(mark, tag);
    open_.push_back({.value = {.kind = kind, .place = place_(mark.line)}, .anchor = anchor});
  }

  void close() {
    Collection closed = std::move(open_.back());
    open_.pop_back();
    if (closed.value.is_map()) merge_into(closed.value);
    add(std::move(closed.value), closed.anchor);
  }

  void add(Value value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) {
      count_copy(value);
      anchored_[anchor] = value;
    }
    if (open_.empty()) return set_root(std::move(value));
    Collection& parent = open_.back();
    if (parent.value.is_list()) return parent.value.children.push_back(std::move(value));
    if (!parent.key) {
      check_key(parent.value, value);
      parent.key = std::move(value);
      return;
    }
    value.key = std::move(parent.key->text);
    value.place = std::move(parent.key->place);
    parent.key.reset();
    parent.value.children.push_back(std::move(value));
  }

  static void check_key(const Value& map, const Value& key) {
    if (!key.is_scalar()) {
      throw InputError(
          "{}: a list or a map is used as a key; put quotes around text that starts "
          "with {{ or [",
          key.place);
    }
    if (const Value* first = map.find(key.text)) {
      throw InputError("{}: {} is given twice, first at {}; keep one", key.place, key.text,
                       first->place);
    }
  }

  void set_root(Value value) {
    if (value.is_blank()) return;
    if (!root_.is_blank()) {
      throw InputError(
          "{}: a second YAML document starts here; remove the --- above it, or "
          "indent it like the first",
          value.place);
    }
    root_ = std::move(value);
  }

  std::string_view text_;
  PlaceOfLine place_;
  Origin origin_;
  Value root_;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, Value> anchored_;
  std::size_t copied_bytes_ = 0;
  int document_start_ = -1;
  int last_line_ = 0;
};

std::vector<std::string> split_lines(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::string_view mend_for(const YAML::Exception& error, std::string_view line) {
  if (line.substr(0, line.find_first_not_of(" \t")).find('\t') != std::string_view::npos) {
    return "Indent with spaces, not tabs";
  }
  if (line.starts_with("```")) return "Remove the lines of backticks around the recipe";
  if (error.msg.find("escape") != std::string::npos || error.msg.find("hex") != std::string::npos) {
    return "Put text with backslashes in single quotes";
  }
  return "Check the indentation and the brackets, and put quotes around text with : { or [ in it";
}

Value parse(std::string text, Origin origin, const PlaceOfLine& place) {
  // yaml-cpp lets an unclosed quote swallow the rest of a text that ends in a line break.
  text += text.ends_with('\n') ? "#" : "\n#";
  std::istringstream stream(text);
  TreeBuilder builder(text, place, origin);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) {
      throw InputError("{}: a quote that opens here, or soon after, is never closed; close it",
                       place(builder.last_line()));
    }
    const std::vector<std::string> lines = split_lines(text);
    const int line = std::clamp(error.mark.line, 0, static_cast<int>(lines.size()) - 2);
    for (int i = 0; i <= line; ++i) refuse_no_break_space(lines[i], place(i));
    throw InputError("{}: not valid YAML: {}. {}", place(line), error.msg,
                     mend_for(error, lines[line]));
  }
  return builder.take_root();
}

}  // namespace

Value read_yaml(const Path& file, Origin origin) {
  return parse(read_text(file), origin,
               [&](int line) { return fmt::format("{}:{}", file.string(), line + 1); });
}

Value parse_override(std::string_view key, std::string text) {
  return parse(std::move(text), Origin::user,
               [&](int) { return fmt::format("{}: --{}", command_line, key); });
}

Value plain_scalar(std::string_view text, std::string_view place, Origin origin) {
  Value value{.place = std::string(place), .origin = origin};
  value.text = origin == Origin::user ? expand_variables(text, place) : unescape_variables(text);
  if (text.find("${") != std::string_view::npos) value.written = text;
  if (utf8::first_invalid(value.text))
    throw InputError("{}: a value is not UTF-8 text; convert it", place);
  return value;
}

}  // namespace ftune::recipe
