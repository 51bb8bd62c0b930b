#include "report/metrics.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {

double StepMetrics::value_of(std::string_view field) const {
  if (field == "loss") return loss;
  for (const std::vector<NamedValue>* values : {&own, &validation}) {
    const auto found = std::ranges::find(*values, field, &NamedValue::field);
    if (found != values->end()) return found->value;
  }
  return NAN;
}

std::string to_json_line(const StepMetrics& metrics) {
  Json line{{"step", metrics.step},
            {"loss", metrics.loss},
            {"grad_norm", metrics.grad_norm},
            {"lr", metrics.lr},
            {"tokens", metrics.tokens},
            {"target_tokens", metrics.target_tokens},
            {"tokens_per_s", metrics.tokens_per_s},
            {"peak_memory_bytes", metrics.peak_memory_bytes},
            {"skipped", metrics.skipped}};
  for (const auto& [field, value] : metrics.own) line[field] = value;
  for (const auto& [field, value] : metrics.validation) line[field] = value;
  for (const auto& [field, value] : metrics.initial) line[std::string(kInitial) + field] = value;
  return line.dump() + '\n';
}

StepMetrics parse_metrics(std::string_view text) {
  Json line = Json::parse(text);
  const auto number = [](const Json& value) { return value.is_null() ? NAN : value.get<double>(); };
  const auto take = [&](const char* field) {
    Json value = line.at(field);
    line.erase(field);
    return value;
  };
  StepMetrics metrics{.step = take("step"),
                      .loss = number(take("loss")),
                      .grad_norm = number(take("grad_norm")),
                      .lr = number(take("lr")),
                      .tokens = take("tokens"),
                      .target_tokens = take("target_tokens"),
                      .tokens_per_s = number(take("tokens_per_s")),
                      .peak_memory_bytes = take("peak_memory_bytes"),
                      .skipped = take("skipped")};
  for (const auto& item : line.items()) metrics.own.push_back({item.key(), number(item.value())});
  return metrics;
}

MetricsFile::MetricsFile(Path path, std::string earlier)
    : path_(std::move(path)), text_(std::move(earlier)) {
  write_file(path_, text_);
  file_.open(path_, std::ios::app);
}

void MetricsFile::add(const StepMetrics& metrics) {
  const std::string line = to_json_line(metrics);
  text_ += line;
  if (!(file_ << line << std::flush)) {
    throw Error("{}: can't write it: {}", path_.string(), last_system_error());
  }
}

std::string MetricsFile::add_to_last(const std::vector<NamedValue>& validation) {
  const Json last = Json::parse(text_.substr(text_.rfind('\n', text_.size() - 2) + 1));
  Json line{{"step", last.at("step")}};
  for (const auto& [field, value] : validation) {
    text_.insert(text_.rfind('}'), fmt::format(",{}:{}", Json(field).dump(), Json(value).dump()));
    line[field] = value;
  }
  *this = MetricsFile(path_, text_);
  return line.dump() + '\n';
}

}  // namespace ftune
