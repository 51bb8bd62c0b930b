#include "data/collector.hpp"

#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {

std::string_view explain(Remark remark) {
  switch (remark) {
    case Remark::reply_without_stop:
      return "the chat template ends a reply with no stop token, so the model won't learn to stop. "
             "End replies with {{ eos_token }}, or add the template's closing token to "
             "eos_token_id in the model's generation_config.json";
    case Remark::reply_without_end:
      return "no stop token comes between one response_marker and the next, so the earlier reply "
             "has no known end and is not a target";
    case Remark::token_across_boundary:
      return "one token spans the prompt's end and the reply's start. It is a target, but the "
             "prompt alone ends in other ids; a blank at the join is the usual cause";
    case Remark::own_system_prompt:
      return "the row's own system message takes the place of system_prompt";
    case Remark::reasoning_removed:
      return "the chat template removes the reasoning of earlier replies. Those are not targets, "
             "since they would teach answering without thinking; `train_on: each_turn` trains on "
             "each with its reasoning";
    case Remark::reasoning_unwritten:
      return "the chat template never writes a reply's reasoning, so only the answer is learnt";
    case Remark::tools_unwritten:
      return "the chat template doesn't list the row's tools, so the model won't see them";
    case Remark::special_token_in_text:
      return "a message spells out a special token, which the model takes for the token itself";
  }
  return {};
}

Collector::Collector(const DatasetRecipe& recipe, std::string section, std::int64_t max_length)
    : recipe_(&recipe), section_(std::move(section)), max_length_(max_length) {}

void Collector::add(Encoded row) {
  Example& example = row.example;
  if (!example.is_target.empty()) example.is_target.front() = 0;
  if (example.target_count() == 0) return without_target_.add(example.source);

  if (std::ssize(example.ids) > max_length_) {
    if (recipe_->too_long != TooLong::truncate) {
      return too_long_.add(example.source, count_of(std::ssize(example.ids), "token"));
    }
    example.ids.resize(max_length_);
    example.is_target.resize(max_length_);
    if (example.target_count() == 0) return cut_to_nothing_.add(example.source);
    cut_.add(example.source);
  }
  for (const auto& [remark, detail] : row.remarks) remarks_[remark].add(example.source, detail);
  examples_.add(example);
}

void Collector::add_bad(std::string_view source, std::string_view problem) {
  bad_.add(source, problem);
}

Dataset Collector::finish(Notes& notes) && {
  refuse_rows();
  Dataset dataset = std::move(examples_).finish();

  std::vector<std::string> losses;
  const auto note = [&](std::string_view verb, const Tally& rows, std::string_view reason) {
    if (!rows.empty()) losses.push_back(fmt::format("{} {}", verb, rows.summary(reason)));
  };
  const std::string limit = fmt::format("model.max_seq_length, {}", max_length_);
  note("cut", cut_, "to " + limit);
  note("dropped", too_long_, "longer than " + limit);
  note("dropped", cut_to_nothing_, "with no target within " + limit);
  note("dropped", without_target_,
       recipe_->response_marker ? "with no response_marker" : "with no target");
  note("skipped", bad_, "as bad");

  if (dataset.size() == 0) {
    const bool too_short = !too_long_.empty() || !cut_to_nothing_.empty();
    throw InputError("{}: no example is left: {}. {}", section_, fmt::join(losses, "; "),
                     too_short ? "Raise model.max_seq_length" : "Mend the rows");
  }
  if (!losses.empty()) notes.warn("{}: {}", section_, fmt::join(losses, "; "));
  for (const auto& [remark, rows] : remarks_) {
    notes.warn("{}: in {}, {}", section_, rows.summary(), explain(remark));
  }
  return dataset;
}

void Collector::refuse_rows() const {
  if (!bad_.empty() && recipe_->bad_rows == BadRows::error) {
    throw InputError("{}\nMend {}, or set {}.bad_rows to skip", bad_.list(),
                     bad_.count() == 1 ? "the row" : "the rows", section_);
  }
  if (!too_long_.empty() && recipe_->too_long == TooLong::error) {
    throw InputError(
        "{}\nThat is more than model.max_seq_length, {}. Raise it, or set {}.too_long to truncate "
        "or drop",
        too_long_.list(), max_length_, section_);
  }
}

}  // namespace ftune
