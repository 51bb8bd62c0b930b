#include "data/load.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <limits>
#include <map>
#include <utility>
#include <variant>

#include <sched.h>

#include "data/collector.hpp"
#include "data/encoder.hpp"
#include "data/formats.hpp"
#include "data/jsonl.hpp"
#include "data/settings.hpp"
#include "data/split.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// Calls `work` with each index below `count`, on every core that the process may use.
template <typename Work>
void in_parallel(std::size_t count, const Work& work) {
  cpu_set_t cores;
  const int threads = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> workers(std::min<std::size_t>(threads, count));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (std::size_t index = next++; index < count; index = next++) work(index);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

// The file's name, unless another of the data set's files has it too.
std::string source_name(const Path& path, const DatasetRecipe& recipe) {
  const bool is_unique = std::ranges::count(recipe.path, path.filename(), &Path::filename) == 1;
  return is_unique ? path.filename() : path;
}

// The recipe's format, or else that of the first row that has one. Leaves the file at its start.
DatasetFormat choose_format(JsonlFile& file, const Path& path, const DatasetRecipe& recipe) {
  std::string first_problem;
  while (const std::optional<Row> row = file.next()) {
    try {
      const DatasetFormat format = recipe.format == DatasetFormat::automatic
                                       ? detect_format(row->parse(), recipe)
                                       : recipe.format;
      file.rewind();
      return format;
    } catch (const InputError& error) {
      if (!first_problem.empty()) continue;
      first_problem = fmt::format("{}: {}", row->source, error.what());
      if (!row->text.starts_with('{')) first_problem += ". Expected JSONL: one JSON object a line";
    }
  }
  if (!first_problem.empty()) throw InputError("{}", first_problem);
  throw InputError("{}: the file has no rows. Write one JSON object a line", path.string());
}

// Turns rows of one format into examples. It may be used from several threads at once.
struct RowEncoder {
  const DatasetRecipe* recipe;
  DatasetFormat format;
  std::int64_t vocabulary;
  std::optional<Encoder> encoder;  // `tokens` rows need none.

  bool has_template() const { return encoder && encoder->chat_template(); }

  Encoded operator()(const Row& row) const {
    Content content = read_content(row.parse(), format, *recipe, has_template());
    Encoded encoded;
    if (!encoder) {
      encoded.example = std::get<Example>(std::move(content));
    } else if (auto* chat = std::get_if<Chat>(&content)) {
      encoded = encoder->encode(std::move(*chat));
    } else {
      encoded = encoder->encode(std::get<PlainText>(content));
    }
    for (const std::int32_t id : encoded.example.ids) {
      if (id >= vocabulary) {
        throw InputError("token id {} is outside the model's vocabulary of {}; use its tokenizer",
                         id, human_count(vocabulary));
      }
    }
    encoded.example.source = row.source;
    return encoded;
  }
};

// Threads only fill in each row's own slot, so their number can't change the result.
void collect(const std::vector<Row>& rows, const RowEncoder& encode, Collector& collector) {
  std::vector<std::variant<Encoded, std::string>> results(rows.size());
  in_parallel(rows.size(), [&](std::size_t i) {
    try {
      results[i] = encode(rows[i]);
    } catch (const InputError& error) {
      results[i] = error.what();
    }
  });
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (auto* encoded = std::get_if<Encoded>(&results[i])) {
      collector.add(std::move(*encoded));
    } else {
      collector.add_bad(rows[i].source, std::get<std::string>(results[i]));
    }
  }
}

// Up to `most` rows, and few enough that their examples fit in memory beside the data set.
std::vector<Row> next_rows(JsonlFile& file, std::int64_t most) {
  constexpr std::size_t most_bytes = 4 << 20;
  std::vector<Row> rows;
  for (std::size_t bytes = 0; bytes < most_bytes && std::ssize(rows) < most;) {
    std::optional<Row> row = file.next();
    if (!row) break;
    bytes += row->text.size();
    rows.push_back(std::move(*row));
  }
  return rows;
}

struct LoadedSet {
  Dataset dataset;
  std::string origin;  // "chat rows"
  std::optional<std::string> chat_template;
};

class Loader {
 public:
  Loader(const ModelText& model, std::int64_t max_length)
      : model_(&model), max_length_(max_length) {}

  LoadedSet load(const DatasetRecipe& recipe, const std::string& section) {
    Collector collector(recipe, section, max_length_);
    std::map<DatasetFormat, RowEncoder> encoders;
    std::int64_t room = recipe.limit.value_or(std::numeric_limits<std::int64_t>::max());
    for (const Path& path : recipe.path) {
      if (room == 0) break;
      JsonlFile file(path, source_name(path, recipe));
      const DatasetFormat format = choose_format(file, path, recipe);
      if (!encoders.contains(format)) {
        encoders.emplace(format, make_encoder(recipe, format));
        check_settings(recipe, section, format, encoders.at(format).has_template());
      }
      for (auto rows = next_rows(file, room); !rows.empty(); rows = next_rows(file, room)) {
        log::status(fmt::format("Tokenizing {}", rows.front().source));
        collect(rows, encoders.at(format), collector);
        log::status("");
        room -= std::ssize(rows);
      }
    }

    LoadedSet set;
    set.dataset = std::move(collector).finish();
    for (const auto& [format, rows] : encoders) {
      set.origin +=
          fmt::format("{}{} rows", set.origin.empty() ? "" : " and ", format_name(format));
      if (format == DatasetFormat::completion) {
        set.origin += rows.has_template() ? " in the chat template" : " as plain text";
      }
      if (rows.has_template()) set.chat_template = rows.encoder->chat_template()->source();
    }
    return set;
  }

 private:
  RowEncoder make_encoder(const DatasetRecipe& recipe, DatasetFormat format) {
    RowEncoder rows{
        .recipe = &recipe, .format = format, .vocabulary = model_->vocabulary, .encoder = {}};
    if (format == DatasetFormat::tokens) return rows;
    if (!tokenizer_) tokenizer_ = Tokenizer::load(model_->folder);
    std::optional<ChatTemplate> chat_template;
    if (format != DatasetFormat::text) {
      chat_template = choose_template(recipe, model_->folder, *tokenizer_, model_->now);
    }
    rows.encoder.emplace(recipe, *tokenizer_, std::move(chat_template), model_->stop_ids);
    return rows;
  }

  const ModelText* model_;
  std::int64_t max_length_;
  std::optional<Tokenizer> tokenizer_;
};

void log_summary(std::string_view section, const Dataset& dataset, std::string_view origin) {
  const double share =
      static_cast<double>(dataset.target_count()) / static_cast<double>(dataset.token_count());
  log::info("{}: {} from {}; {} tokens, {:.0f}% targets, longest {}", section,
            count_of(dataset.size(), "example"), origin, human_count(dataset.token_count()),
            100 * share, human_count(dataset.longest()));
}

}  // namespace

Datasets load_datasets(const Recipe& recipe, const ModelText& model) {
  Loader loader(model, recipe.model.max_seq_length);
  LoadedSet train = loader.load(recipe.dataset, "dataset");
  std::optional<Dataset> validation;
  std::string validation_origin = "the training rows";
  if (recipe.validation_dataset && recipe.validation_dataset->fraction) {
    Split split = hold_out(train.dataset, *recipe.validation_dataset->fraction, recipe.seed);
    train.dataset = std::move(split.kept);
    validation = std::move(split.held_out);
  } else if (recipe.validation_dataset) {
    LoadedSet own = loader.load(recipe.validation_dataset->dataset, "validation_dataset");
    validation = std::move(own.dataset);
    validation_origin = own.origin;
  }

  log_summary("dataset", train.dataset, train.origin);
  if (validation) log_summary("validation_dataset", *validation, validation_origin);
  return {.train = std::move(train.dataset),
          .validation = std::move(validation),
          .chat_template = std::move(train.chat_template)};
}

}  // namespace ftune
