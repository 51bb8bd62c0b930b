// The types of types.hpp that name files and folders.
#include <algorithm>
#include <filesystem>
#include <set>
#include <span>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include "recipe/scalars.hpp"
#include "recipe/types.hpp"
#include "recipe/variables.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {
namespace {

namespace fs = std::filesystem;

enum class Entry { file, folder };

bool is_path(const Value& value) { return !value.is_null() && !value.text.empty(); }

Path path_in(const Value& value) {
  return value.origin == Origin::user ? expand_home(value.text) : Path(value.text);
}

// Absolute. A file keeps its own name even if it is a link, since its ending may matter.
Path settle(const Path& path, Entry kind) {
  std::error_code error;
  const Path whole = fs::absolute(path, error);
  const Path settled = kind == Entry::folder
                           ? fs::weakly_canonical(whole, error)
                           : fs::weakly_canonical(whole.parent_path(), error) / whole.filename();
  return error ? whole : settled;
}

std::vector<Path> places_to_look(const Value& value, Entry kind, const Context& context) {
  const Path given = path_in(value);
  const Path here = settle(given, kind);
  const Path beside = settle(context.recipe_folder / given, kind);
  return here == beside ? std::vector{here} : std::vector{here, beside};
}

std::optional<Path> find_input(const Value& value, Entry kind, const Context& context) {
  for (const Path& path : places_to_look(value, kind, context)) {
    std::error_code ignored;
    const fs::file_status status = fs::status(path, ignored);
    if (fs::exists(status) && fs::is_directory(status) == (kind == Entry::folder)) return path;
  }
  return std::nullopt;
}

Path require_input(const Value& value, Entry kind, const Context& context) {
  if (auto path = find_input(value, kind, context)) return *std::move(path);
  if (!context.needs_inputs) return value.text;
  const bool file = kind == Entry::file;
  const char* wanted = file ? "file" : "folder";
  if (find_input(value, file ? Entry::folder : Entry::file, context)) {
    throw InputError("{}: {} is {}, which is a {}; expected a {}", value.place, context.key,
                     shown(value), file ? "folder" : "file", wanted);
  }
  std::vector<std::string> tried;
  for (const Path& path : places_to_look(value, kind, context)) tried.push_back(path.string());
  throw InputError("{}: {} is {}, but there is no such {}; looked for {}", value.place, context.key,
                   shown(value), wanted, fmt::join(tried, " and "));
}

// Adds the files below `base` that the pattern's `parts` match. `**` is any number of folders.
void match_glob(const Path& base, Path::iterator part, Path::iterator end, std::set<Path>& files) {
  std::error_code ignored;
  if (part == end) {
    if (fs::is_regular_file(base, ignored)) files.insert(base);
    return;
  }
  if (part->string().find_first_of("*?[") == std::string::npos ||
      fs::exists(base / *part, ignored)) {
    return match_glob(base / *part, std::next(part), end, files);
  }
  const bool any_depth = *part == "**" && std::next(part) != end;
  if (any_depth) match_glob(base, std::next(part), end, files);
  for (const fs::directory_entry& entry : fs::directory_iterator(base, ignored)) {
    if (fnmatch(part->c_str(), entry.path().filename().c_str(), FNM_PERIOD) != 0) continue;
    if (!any_depth) {
      match_glob(entry.path(), std::next(part), end, files);
    } else if (!entry.is_symlink(ignored)) {
      match_glob(entry.path(), part, end, files);
    }
  }
}

// "owner/name", unless it reads more like a mistyped path.
bool is_hub_id(const Value& value, const Context& context) {
  const Path path = value.text;
  const std::string ending = lower_case(path.extension().string());
  for (const char* known : {".json", ".jsonl", ".csv", ".tsv", ".txt", ".gz", ".parquet"}) {
    if (ending == known) return false;
  }
  return std::ranges::count(value.text, '/') == 1 && path.is_relative() && path.has_filename() &&
         value.text.find_first_of("*?[~ ") == std::string::npos &&
         !find_input({.text = path.parent_path()}, Entry::folder, context);
}

std::vector<Path> find_data(const Value& value, const Context& context) {
  if (!context.needs_inputs) return {value.text};
  for (const Path& path : places_to_look(value, Entry::file, context)) {
    if (std::error_code ignored; fs::is_directory(path, ignored))
      return {settle(path, Entry::folder)};
    if (std::error_code ignored; fs::exists(path, ignored)) return {path};
    std::set<Path> files;
    match_glob({}, path.begin(), path.end(), files);
    if (!files.empty()) return {files.begin(), files.end()};
  }
  if (is_hub_id(value, context)) return {value.text};
  return {require_input(value, Entry::file, context)};
}

std::string write_path(const Path& path) { return write_text(path.string()); }

bool has_variables(const Value& value) { return !variables_in(value.written).empty(); }

// A word with variables, which names the same file, if any, from every working directory.
std::string anchor(const Value& word, const Context& context) {
  const bool is_relative_input = word.origin == Origin::user && path_in(word).is_relative() &&
                                 find_input(word, Entry::file, context);
  if (!is_relative_input) return word.written;
  const Path folder = find_input(word, Entry::file, {}) ? "." : context.recipe_folder;
  return escape_variables(settle(folder, Entry::folder).string()) + '/' + word.written;
}

std::string read_program_word(const Value& word, const Context& context) {
  if (!has_variables(word)) return escape_variables(program().read(word, context).value());
  return word.text.find('/') == std::string::npos ? word.written : anchor(word, context);
}

std::string read_argument(const Value& word, const Context& context) {
  const bool may_be_file = word.text.find_first_of("./") != std::string::npos;
  if (has_variables(word)) return may_be_file ? anchor(word, context) : word.written;
  const auto file = may_be_file ? find_input(word, Entry::file, context) : std::nullopt;
  return escape_variables(file ? file->string() : word.text);
}

std::string write_words(const std::vector<std::string>& words) {
  std::vector<std::string> written;
  written.reserve(words.size());
  for (const std::string& word : words) {
    written.push_back(word.find("${") == std::string::npos ? write_text(word) : quote(word));
  }
  return fmt::format("[{}]", fmt::join(written, ", "));
}

}  // namespace

Type<Path> input_folder() {
  const auto read = [](const Value& value, const Context& context) -> std::optional<Path> {
    if (!is_path(value)) return std::nullopt;
    return require_input(value, Entry::folder, context);
  };
  return {"a folder", read, write_path};
}

Type<Path> input_file() {
  const auto read = [](const Value& value, const Context& context) -> std::optional<Path> {
    if (!is_path(value)) return std::nullopt;
    return require_input(value, Entry::file, context);
  };
  return {"a file", read, write_path};
}

Type<std::string> program() {
  const auto read = [](const Value& value, const Context& context) -> std::optional<std::string> {
    if (!is_path(value)) return std::nullopt;
    if (value.text.find('/') == std::string::npos) return value.text;
    return require_input(value, Entry::file, context).string();
  };
  return {"a program's name or path", read, write_text};
}

Type<std::vector<std::string>> command_words() {
  using Words = std::vector<std::string>;
  const auto read = [](const Value& value, const Context& context) -> std::optional<Words> {
    if (!value.is_list() || value.children.empty() || !is_path(value.children.front())) {
      return std::nullopt;
    }
    Words words{read_program_word(value.children.front(), context)};
    for (const Value& word : std::span(value.children).subspan(1)) {
      if (!word.is_scalar()) return std::nullopt;
      words.push_back(read_argument(word, context));
    }
    return words;
  };
  return {"a list of words, as in [./grader, --strict]; no shell reads them", read, write_words,
          Shape::list, R"({"type": "array", "minItems": 1})"};
}

Type<std::vector<Path>> data_sources() {
  using Paths = std::vector<Path>;
  const auto read = [](const Value& value, const Context& context) -> std::optional<Paths> {
    Paths files;
    for (const Value& item : value.is_list() ? value.children : std::vector{value}) {
      if (!is_path(item)) return std::nullopt;
      std::ranges::copy(find_data(item, context), std::back_inserter(files));
    }
    if (files.empty()) return std::nullopt;
    return files;
  };
  const auto write = [](const Paths& files) {
    return files.size() == 1 ? write_path(files.front()) : write_list({files.begin(), files.end()});
  };
  return {"a file, a folder, a glob, a Hub id, or a list of them", read, write, Shape::list,
          one_or_list(text().json_schema)};
}

Type<std::string> folder_or_hub_id() {
  const auto read = [](const Value& value, const Context& context) -> std::optional<std::string> {
    if (!is_path(value)) return std::nullopt;
    return find_input(value, Entry::folder, context).value_or(value.text).string();
  };
  return {"a Hub id or a folder", read, write_text};
}

Type<std::string> template_source() {
  const auto is_word = [](const std::string& text) { return text == "auto" || text == "none"; };
  const auto read = [=](const Value& value, const Context& context) -> std::optional<std::string> {
    if (std::string word = lower_case(value.text); is_word(word)) return word;
    if (!is_path(value)) return std::nullopt;
    if (is_template_text(value.text)) return value.text;
    return require_input(value, Entry::file, context).string();
  };
  const auto write = [=](const std::string& text) {
    return is_word(text) ? text : write_text(text);
  };
  return {"auto, none, a file, or a template's text in quotes", read, write};
}

Type<Path> output_path() {
  const auto read = [](const Value& value, const Context&) -> std::optional<Path> {
    if (!is_path(value)) return std::nullopt;
    return path_in(value);
  };
  return {"a path", read, write_path};
}

}  // namespace ftune::recipe
