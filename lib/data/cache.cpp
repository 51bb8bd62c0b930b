// An entry is one file, which appears whole or not at all: a line of JSON, the training set's
// bytes, and the validation set's. Runs that share the folder therefore need no lock.
#include "data/cache.hpp"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <random>
#include <utility>

#include "data/encoder.hpp"
#include "recipe/load.hpp"
#include "recipe/objectives/declaration.hpp"
#include "recipe/sources.hpp"
#include "support/cache_folder.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/json.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

namespace fs = std::filesystem;
using Clock = fs::file_time_type::clock;

constexpr std::string_view ending = ".examples";

Path entry_path(const std::string& key) {
  return cache_folder() / "examples" / (key + std::string(ending));
}

bool is_worth_keeping(const Recipe& recipe, const std::vector<Path>& files) {
  constexpr std::uintmax_t least_bytes = 8 << 20;
  constexpr std::int64_t least_rows = 10'000;
  const auto is_short = [&](const DatasetRecipe& source) {
    return source.limit.value_or(least_rows) < least_rows;
  };
  if (std::ranges::all_of(sources_in(recipe.dataset), is_short)) return false;
  std::uintmax_t bytes = 0;
  for (const Path& file : files) {
    std::error_code error;
    const std::uintmax_t size = fs::file_size(file, error);
    if (error) return false;
    bytes += size;
  }
  return bytes >= least_bytes;
}

// The keys that shape the examples, so that a change to any other still finds them.
std::string shaping_keys(const Recipe& recipe) {
  Recipe part{.dataset = recipe.dataset, .validation_dataset = recipe.validation_dataset};
  part.model.max_seq_length = recipe.model.max_seq_length;
  part.dataset.shuffle = true;
  if (recipe.validation_dataset && recipe.validation_dataset->fraction) part.seed = recipe.seed;
  const ObjectiveDeclaration objective = objective_of(recipe);
  return fmt::format("{}{} {} {}", to_yaml(part), objective.name, fmt::underlying(objective.rows),
                     objective.rollouts.value_or(RolloutNeeds()).max_prompt_length);
}

// The text of the recipe's keys, and of every file that the tokenizer and templates come from.
std::vector<std::string> wording(const Recipe& recipe, const Path& model_folder) {
  std::vector<Path> files;
  for (const char* name :
       {"config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
        "chat_template.jinja", "chat_template.json"}) {
    files.push_back(model_folder / name);
  }
  for (const DatasetRecipe& source : all_sources(recipe)) files.emplace_back(source.chat_template);
  std::vector<std::string> texts{shaping_keys(recipe)};
  for (const Path& file : files) {
    std::error_code ignored;
    texts.push_back(fs::is_regular_file(file, ignored) ? "file " + read_file(file) : "none");
  }
  return texts;
}

// Keeps the entries that were used last, and the drafts that a live run may still be writing.
void make_room(const Path& folder, std::uintmax_t needed) {
  constexpr std::uintmax_t most_bytes = std::uintmax_t{20} << 30U;
  constexpr std::size_t most_entries = 16;
  constexpr std::chrono::hours abandoned_after(1);
  std::error_code ignored;  // Another run may be removing the same files.
  std::vector<std::pair<fs::file_time_type, Path>> entries;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    const fs::file_time_type used = file.last_write_time(ignored);
    if (file.path().extension() == ending) {
      entries.emplace_back(used, file.path());
    } else if (file.path().filename().string().find(ending) != std::string::npos &&
               used < Clock::now() - abandoned_after) {
      fs::remove(file.path(), ignored);
    }
  }
  std::ranges::sort(entries, std::greater());
  for (std::size_t kept = 1; const auto& [used, path] : entries) {
    needed += std::min(fs::file_size(path, ignored), most_bytes);
    if (++kept > most_entries || needed > most_bytes) fs::remove(path, ignored);
  }
}

void write_entry(const Path& path, const Datasets& sets, const Notes& notes) {
  const std::string_view validation = sets.validation ? sets.validation->bytes() : "";
  const Json head{{"train_bytes", sets.train.bytes().size()},
                  {"validation_bytes", validation.size()},
                  {"train_sources", sets.train.source_sizes()},
                  {"validation_sources", sets.validation.value_or(Dataset()).source_sizes()},
                  {"held_out_rows", sets.held_out_rows},
                  {"chat_template", sets.chat_template ? Json(*sets.chat_template) : Json()},
                  {"special_ids", sets.special_ids},
                  {"template_args", sets.template_args},
                  {"system_prompt", sets.system_prompt},
                  {"prompt_pattern", sets.prompt_pattern},
                  {"turn_end_ids", sets.turn_end_ids},
                  {"notes", notes.lines}};
  fs::create_directories(path.parent_path());
  make_room(path.parent_path(), sets.train.bytes().size() + validation.size());
  // A process's id would not do as the draft's name: containers that share the folder repeat them.
  const Path draft = fmt::format("{}.{:08x}", path.string(), std::random_device()());
  AtomicFile file(draft);
  file.write(head.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
  file.write(sets.train.bytes());
  file.write(validation);
  file.commit();
  fs::rename(draft, path);
}

Datasets read_entry(const Path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  std::string_view bytes = file->bytes();
  const std::size_t head_size = bytes.find('\n') + 1;
  const Json head = Json::parse(bytes.substr(0, head_size));
  bytes.remove_prefix(head_size);
  const std::size_t train_bytes = head.at("train_bytes");
  if (bytes.size() != train_bytes + head.at("validation_bytes").get<std::size_t>()) {
    throw Error("it has the wrong size");
  }
  Datasets sets{.train = Dataset(file, bytes.substr(0, train_bytes)),
                .special_ids = head.at("special_ids")};
  head.at("held_out_rows").get_to(sets.held_out_rows);
  head.at("template_args").get_to(sets.template_args);
  head.at("system_prompt").get_to(sets.system_prompt);
  head.at("prompt_pattern").get_to(sets.prompt_pattern);
  head.at("turn_end_ids").get_to(sets.turn_end_ids);
  sets.train.set_source_sizes(head.at("train_sources"));
  if (bytes.size() > train_bytes) {
    sets.validation.emplace(file, bytes.substr(train_bytes))
        .set_source_sizes(head.at("validation_sources"));
  }
  if (!head.at("chat_template").is_null()) {
    sets.chat_template = head["chat_template"].get<std::string>();
  }
  const auto lines = head.at("notes").get<decltype(Notes::lines)>();
  log::info("Using the examples cached in {}", path.string());
  for (const auto& [level, line] : lines) log::write(level, line);
  return sets;
}

}  // namespace

std::optional<std::string> cache_key(const Recipe& recipe, const ModelText& model,
                                     const std::vector<Path>& files) {
  if (!is_worth_keeping(recipe, files)) return std::nullopt;
  // Another build of ftune may read the same rows in another way.
  const Path program = "/proc/self/exe";
  Json parts{fs::file_size(program), fs::last_write_time(program).time_since_epoch().count(),
             model.vocabulary, model.stop_ids, fmt::underlying(model.split_by)};
  for (const std::string& text : wording(recipe, model.folder)) {
    parts.push_back(Hash().add(text).hex());
    if (text.find("strftime_now") != std::string::npos) parts.push_back(start_of_day(model.now));
  }
  for (const Path& file : files) {
    parts.push_back(Hash().add(file.string()).add(hash_file(file)).hex());
  }
  return Hash().add(parts.dump()).hex().substr(0, 32);
}

std::optional<Datasets> load_cached(const std::string& key) {
  try {
    Datasets sets = read_entry(entry_path(key));
    std::error_code ignored;
    fs::last_write_time(entry_path(key), Clock::now(), ignored);
    return sets;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void store_in_cache(const std::string& key, const Datasets& sets, const Notes& notes) {
  try {
    write_entry(entry_path(key), sets, notes);
  } catch (const std::runtime_error& error) {
    log::warn(
        "the examples can't be cached, so the next run will tokenize them again ({}). FTUNE_CACHE "
        "moves the cache",
        error.what());
  }
}

}  // namespace ftune
