#include "data/inspect.hpp"

#include <algorithm>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "data/tally.hpp"
#include "support/json.hpp"
#include "support/strings.hpp"
#include "text/tokenizer.hpp"

namespace ftune {
namespace {

// Neighbouring tokens that are all targets, or none of them.
struct Run {
  bool is_target;
  std::string text;
};

std::vector<Run> split_into_runs(const Example& example,
                                 const std::optional<Tokenizer>& tokenizer) {
  const std::span ids(example.ids);
  const auto spell = [&](std::size_t count) {
    return tokenizer ? tokenizer->decode(ids.first(count))
                     : fmt::to_string(fmt::join(ids.first(count), " "));
  };
  // A run that was decoded alone could lose the space before it.
  const std::string whole = spell(ids.size());
  std::vector<Run> runs;
  auto begin = whole.begin();
  for (std::size_t count = 1; count <= ids.size(); ++count) {
    const bool is_target = example.is_target[count - 1] != 0;
    if (count < ids.size() && (example.is_target[count] != 0) == is_target) continue;
    const auto end = std::max(begin, std::ranges::mismatch(whole, spell(count)).in1);
    runs.push_back({is_target, {begin, end}});
    begin = !tokenizer && end != whole.end() ? end + 1 : end;
  }
  return runs;
}

// With one placeholder for each view, so that the text can be read.
Example with_short_pictures(Example example) {
  for (const Picture& picture : example.pictures | std::views::reverse) {
    for (const PictureView& view : picture.views | std::views::reverse) {
      const auto shorten = [&](auto& values) {
        const auto first = values.begin() + view.first_token;
        values.erase(first + 1, first + view.token_count);
      };
      shorten(example.ids);
      shorten(example.is_target);
    }
  }
  return example;
}

std::string describe_picture(const Picture& picture) {
  const PictureSize seen = picture.views.front().size;
  return fmt::format("{}: {} × {}, seen as {} of {} × {}, {}", printable(picture.name),
                     picture.size.width, picture.size.height,
                     count_of(std::ssize(picture.views), "view"), seen.width, seen.height,
                     count_of(picture.token_count(), "token"));
}

// Empty unless it is a reply that was judged.
std::string_view verdict_on(const Dataset& dataset, std::int64_t index) {
  return dataset.target_count() > 0 ? dataset.row(index) : "";
}

}  // namespace

void print_examples(std::ostream& out, const Dataset& dataset, const Path& model_folder,
                    const InspectOptions& options) {
  std::optional<Tokenizer> tokenizer;
  if (std::filesystem::exists(model_folder / "tokenizer.json")) {
    tokenizer = Tokenizer::load(model_folder);
  }
  const std::string_view open = options.colour ? "\x1b[32m⟦" : "⟦";
  const std::string_view close = options.colour ? "⟧\x1b[0m" : "⟧";

  const std::int64_t count = std::min(options.count, dataset.size());
  for (std::int64_t i = 0; i < count; ++i) {
    const Example example = dataset[i];
    const std::string_view verdict = verdict_on(dataset, i);
    out << fmt::format(
        "--- {}{}{}: {}, {}\n", printable(example.source), verdict.empty() ? "" : ", ", verdict,
        count_of(std::ssize(example.ids), "token"), count_of(example.target_count(), "target"));
    for (const Picture& picture : example.pictures)
      out << "--- " << describe_picture(picture) << '\n';
    std::string text;
    for (const Run& run : split_into_runs(with_short_pictures(example), tokenizer)) {
      if (!tokenizer && !text.empty()) text += ' ';
      const std::string shown = printable(run.text);
      text += run.is_target ? fmt::format("{}{}{}", open, shown, close) : shown;
    }
    out << text << (text.ends_with('\n') ? "\n" : "\n\n");
  }
  out << fmt::format("{} of {}. Targets are between ⟦ and ⟧.\n", human_count(count),
                     count_of(dataset.size(), "example"));
}

void print_examples_as_json(std::ostream& out, const Dataset& dataset) {
  for (std::int64_t i = 0; i < dataset.size() && out; ++i) {
    const Example example = dataset[i];
    std::vector<std::int32_t> labels = example.ids;
    for (std::size_t position = 0; position < labels.size(); ++position) {
      if (example.is_target[position] == 0) labels[position] = no_label;
    }
    Json line{{"source", example.source}, {"input_ids", example.ids}, {"labels", labels}};
    if (const std::string_view verdict = verdict_on(dataset, i); !verdict.empty())
      line["reply"] = verdict;
    for (const Picture& picture : example.pictures) {
      line["pictures"].push_back(Json{{"name", picture.name},
                                      {"width", picture.size.width},
                                      {"height", picture.size.height},
                                      {"tokens", picture.token_count()}});
    }
    out << line.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
  }
}

}  // namespace ftune
