#include "report/html.hpp"

#include <algorithm>
#include <vector>

#include <sys/stat.h>

#include "report/history.hpp"
#include "report/replies.hpp"
#include "report/results.hpp"
#include "support/error.hpp"
#include "support/litter.hpp"
#include "support/strings.hpp"

namespace ftune {

extern const char* const kReportStyle;
extern const char* const kReportScript;

namespace {

constexpr std::size_t kMostPoints = 600;  // About the width of a chart, in pixels.

// The policy keeps the page from fetching anything, whatever might get into it.
constexpr const char* kPage = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ftune report</title>
<style>
{}</style>
<body>
<noscript>This report draws itself with JavaScript. In JupyterLab, press “Trust HTML”.</noscript>
<main></main>
<script id="data" type="application/json">{}</script>
<script>
{}</script>
</html>
)";

// A point is [step, value], or for several steps [their middle, mean, least, most], so that a
// spike still shows.
Json thinned(const std::vector<Point>& points) {
  const std::size_t width = (points.size() + kMostPoints - 1) / kMostPoints;
  Json shown = Json::array();
  for (std::size_t first = 0; first < points.size(); first += width) {
    const auto part = std::span(points).subspan(first, std::min(width, points.size() - first));
    if (width == 1) {
      shown.push_back({part.front().step, part.front().value});
      continue;
    }
    double mean = 0;
    for (const Point& point : part) mean += point.value / static_cast<double>(part.size());
    const auto [least, most] = std::ranges::minmax(part, {}, &Point::value);
    shown.push_back({part[part.size() / 2].step, mean, least.value, most.value});
  }
  return shown;
}

Json describe_series(const std::vector<Point>& points) {
  const auto pair = [](const Point& point) { return Json{point.step, point.value}; };
  const auto [least, most] = std::ranges::minmax(points, {}, &Point::value);
  return {{"points", thinned(points)},
          {"first", pair(points.front())},
          {"last", pair(points.back())},
          {"least", pair(least)},
          {"most", pair(most)}};
}

Json object_in(const Path& file) {
  if (!exists(file)) return Json::object();
  Json json = read_json(file);
  if (!json.is_object()) throw InputError("{}: expected a JSON object. Remove it", file.string());
  return json;
}

Json describe_run(const RunFiles& run) {
  History history = read_history(run.metrics());
  Json series = Json::object();
  for (const auto& [name, points] : history.series) series[name] = describe_series(points);
  const std::size_t skips = history.skipped.size();
  history.skipped.resize(std::min(skips, kMostPoints));
  const Json summary = object_in(run.summary());
  const Json results = results_of(history, summary);
  const Json& best = results["best_step"];
  struct stat status{};
  stat(run.metrics().c_str(), &status);
  return {
      {"name", printable(run.name())},
      {"path", printable(run.path().string())},
      {"updated", status.st_mtime},
      {"summary", summary},
      {"results", results},
      {"replies", describe_replies(run.replies(), best.is_number() ? best.get<std::int64_t>() : 0)},
      {"step", history.last_step},
      {"tokens", history.tokens},
      {"seconds", history.seconds},
      {"skips", skips},
      {"skipped", history.skipped},
      {"series", series},
      {"samples", sample_completions(run.completions())},
      {"checks", object_in(run.checks())},
      {"recipe", exists(run.recipe()) ? printable(read_file(run.recipe())) : ""}};
}

// Only `<` can end a script element, or change how it is read, and JSON has it only in strings.
std::string inert(const Json& json) {
  std::string text;
  for (const char letter : json.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    if (letter == '<') {
      text += "\\u003c";
    } else {
      text += letter;
    }
  }
  return text;
}

std::vector<RunFiles> runs_in(std::span<const Path> folders) {
  std::vector<RunFiles> runs(folders.begin(), folders.end());
  for (const RunFiles& run : runs) {
    // A checkpoint has metrics too, but nothing may be added to it.
    if (!exists(run.metrics()) || exists(run.path() / "manifest.json")) {
      throw InputError("{} is not a run's folder. Name the output_dir of a run that has started",
                       run.path().string());
    }
  }
  return runs;
}

}  // namespace

std::string html_report(std::span<const RunFiles> runs, bool live) {
  Json data{{"live", live}};
  for (const RunFiles& run : runs) data["runs"].push_back(describe_run(run));
  return fmt::format(kPage, kReportStyle, inert(data), kReportScript);
}

Path write_report(std::span<const Path> folders, const std::optional<Path>& to) {
  const std::vector<RunFiles> runs = runs_in(folders);
  Path file = to.value_or(runs.size() == 1 ? runs.front().report() : "comparison.html");
  if (is_directory(file) || !file.has_filename() || !is_directory(absolute(file).parent_path()))
    throw InputError("--to: {} is not a file in a folder that exists", file.string());
  if (is_other_than_report(file) || (is_symlink(file) && !exists(file))) {
    throw InputError("{} exists, and is not a report. Choose another name with --to",
                     file.string());
  }
  const Path behind_links = weakly_canonical(absolute(file));
  remove_drafts(behind_links);
  write_file(behind_links, html_report(runs, /*live=*/false));
  return file;
}

std::string json_report(std::span<const Path> folders) {
  Json all = Json::array();
  for (const RunFiles& run : runs_in(folders)) {
    const History history = read_history(run.metrics());
    const Json summary = object_in(run.summary());
    Json one{{"name", run.name()},
             {"path", run.path().string()},
             {"state", summary.value("state", Json())},
             {"step", history.last_step},
             {"total_steps", summary.value("total_steps", Json())},
             {"tokens", history.tokens},
             {"seconds", history.seconds}};
    one.update(results_of(history, summary));
    all.push_back(std::move(one));
  }
  return all.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
}

}  // namespace ftune
