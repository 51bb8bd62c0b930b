#include "data/jsonl.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "support/error.hpp"

namespace ftune {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";

std::string_view trim(std::string_view text) {
  // Files that were joined with `cat` have a mark at the start of each part.
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  constexpr std::string_view blanks = " \t\r\n\x1a";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

// What the file is, if it plainly isn't JSONL.
std::optional<std::string_view> other_kind(const Path& path, std::string_view bytes) {
  constexpr std::array signatures{
      std::pair{"\xff\xfe"sv, "UTF-16 text"sv},
      std::pair{"\xfe\xff"sv, "UTF-16 text"sv},
      std::pair{"{\0"sv, "UTF-16 text"sv},
      std::pair{"\0{"sv, "UTF-16 text"sv},
      std::pair{"\x1f\x8b"sv, "compressed with gzip"sv},
      std::pair{"PK\x03\x04"sv, "a zip archive or a spreadsheet"sv},
      std::pair{"PAR1"sv, "a Parquet file"sv},
      std::pair{"["sv, "a JSON array"sv},
      std::pair{"{\n"sv, "JSON that is spread over several lines"sv},
      std::pair{"{\r"sv, "JSON that is spread over several lines"sv},
      std::pair{"version https://git-lfs"sv, "a Git LFS pointer, not the data"sv},
  };
  const std::string_view start = trim(bytes);
  for (const auto& [signature, kind] : signatures) {
    if (start.starts_with(signature)) return kind;
  }
  if (path.extension() == ".csv" || path.extension() == ".tsv") return "a table";
  return std::nullopt;
}

}  // namespace

Json Row::parse() const {
  Json row = parse_strictly(text);
  if (!row.is_object()) throw InputError("the row is {}; expected a JSON object", show(row));
  return row;
}

JsonlFile::JsonlFile(const Path& path, std::string name)
    : file_(path), name_(std::move(name)), rest_(file_.bytes()) {
  if (const auto kind = other_kind(path, rest_)) {
    throw InputError("{}: this is {}. Convert it to JSONL: one JSON object a line, in UTF-8",
                     path.string(), *kind);
  }
}

std::optional<Row> JsonlFile::next() {
  while (!rest_.empty()) {
    const auto* end = std::ranges::find_if(rest_, [](char c) { return c == '\n' || c == '\r'; });
    const std::string_view line(rest_.begin(), end);
    rest_.remove_prefix(line.size());
    if (!rest_.empty()) rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : 1);
    ++line_;
    if (const std::string_view text = trim(line); !text.empty()) {
      return Row{.source = fmt::format("{}:{}", name_, line_), .text = text};
    }
  }
  return std::nullopt;
}

void JsonlFile::rewind() {
  rest_ = file_.bytes();
  line_ = 0;
}

Json parse_strictly(std::string_view text) {
  // The parser would take a zero byte for the end of the text.
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos) {
    throw InputError("not valid JSON: byte {} is zero", zero + 1);
  }

  constexpr int deepest = 100;
  std::vector<std::set<std::string>> open_objects;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > deepest) throw InputError("the JSON is nested more than {} deep", deepest);
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key &&
        !open_objects.back().insert(value.get<std::string>()).second) {
      throw InputError("the key {} is given twice; keep one", show(value));
    }
    return true;
  };
  try {
    return Json::parse(text, check);
  } catch (const Json::parse_error& error) {
    // What the parser last read may be long, and need not be UTF-8.
    const std::string reason = describe(error);
    throw InputError("not valid JSON at byte {}: {}", error.byte,
                     reason.substr(0, reason.find("; last read")));
  } catch (const Json::exception& error) {
    throw InputError("not valid JSON: {}", describe(error));
  }
}

std::string show(const Json& value) {
  if (value.is_object()) return "an object";
  if (value.is_array()) return value.empty() ? "an empty list" : "a list";
  constexpr std::size_t longest = 40;
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  return text.size() <= longest ? text : "a long string";
}

}  // namespace ftune
