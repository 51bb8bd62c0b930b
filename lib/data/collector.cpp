#include "data/collector.hpp"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "data/pictures/tokens.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {

Collector::Collector(const DatasetRecipe& recipe, std::string section, std::int64_t max_length)
    : recipe_(&recipe), section_(std::move(section)), max_length_(max_length) {}

void Collector::add(const std::string& source, EncodedRow row) {
  if (row.examples.empty()) return without_target_.add(source);
  bool is_kept = false;
  for (Example& example : row.examples) {
    example.source = source;
    if (row.shared_start && recipe_->too_long == TooLong::automatic && max_length_ > 1 &&
        std::ssize(example.ids) > max_length_) {
      add_in_parts(example, *row.shared_start);
      is_kept = true;
    } else if (fit(example)) {
      keep(example);
      is_kept = true;
    }
  }
  if (is_kept) note_kept(source, row);
}

void Collector::add_judged(const std::string& source, EncodedRow row) {
  if (row.examples.empty()) return without_target_.add(source);
  const auto is_tie = [&] {
    return row.examples.size() == 2 && row.examples.front().ids == row.examples.back().ids;
  };
  if (is_tie()) return tied_.add(source);
  for (Example& example : row.examples) {
    example.source = source;
    if (!fit(example)) return;
  }
  if (is_tie()) return cut_to_a_tie_.add(source);
  for (std::size_t i = 0; i < row.examples.size(); ++i) keep(row.examples[i], row.verdicts[i]);
  note_kept(source, row);
}

void Collector::keep(const Example& example, std::string_view verdict) {
  examples_.add(example, verdict);
  ++example_count_;
}

void Collector::note_kept(const std::string& source, const EncodedRow& row) {
  remarks_.add(source, row.remarks);
  keep_shared(wording_, row.wording);
  for (const TokenId id : row.turn_ends) ++turn_ends_[id];
  if (row.thinks) thinks_ = *row.thinks || thinks_.value_or(false);
}

// Cuts the example to the limit, and returns whether anything of it is left.
bool Collector::fit(Example& example) {
  const auto lose = [&](Tally& tally, std::string_view detail = {}) {
    tally.add(example.source, detail);
    return false;
  };
  if (!example.is_target.empty()) example.is_target.front() = 0;
  if (example.target_count() == 0) return lose(without_target_);

  if (std::ssize(example.ids) > max_length_) {
    if (recipe_->too_long == TooLong::drop || recipe_->too_long == TooLong::error) {
      return lose(too_long_, count_of(std::ssize(example.ids), "token"));
    }
    const std::int64_t begin =
        recipe_->too_long == TooLong::truncate_left ? std::ssize(example.ids) - max_length_ : 0;
    const std::size_t pictures = example.pictures.size();
    keep_tokens(example, begin, begin + max_length_);
    if (example.target_count() == 0) return lose(cut_to_nothing_);
    if (example.pictures.size() < pictures) pictures_cut_.add(example.source);
    cut_.add(example.source);
  }
  return true;
}

// Each part after the first repeats the text's BOS and the token before its own as context, so
// every token is a target exactly once.
void Collector::add_in_parts(const Example& text, std::size_t shared_start) {
  split_.add(text.source);
  const std::int64_t start = std::min<std::int64_t>(shared_start, max_length_ - 2);
  const auto ids = text.ids.begin();
  for (std::int64_t next = 1; next < std::ssize(text.ids);) {
    Example part{.ids = {ids, ids + std::min(start, next - 1)}, .source = text.source};
    part.is_target.resize(part.ids.size() + 1);
    const std::int64_t end =
        std::min(next + max_length_ - std::ssize(part.is_target), std::ssize(text.ids));
    part.ids.insert(part.ids.end(), ids + next - 1, ids + end);
    part.is_target.resize(part.ids.size(), 1);
    keep(part);
    next = end;
  }
}

std::vector<TokenId> Collector::turn_end_ids() const {
  std::vector<TokenId> ids;
  ids.reserve(turn_ends_.size());
  for (const auto& [id, count] : turn_ends_) ids.push_back(id);
  std::ranges::stable_sort(ids, std::greater(), [&](TokenId id) { return turn_ends_.at(id); });
  return ids;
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
  note("cut whole pictures off", pictures_cut_, "");
  note("dropped", too_long_, "longer than " + limit);
  note("dropped", cut_to_nothing_, "with no target within " + limit);
  note("dropped", without_target_,
       recipe_->response_marker ? "with no response_marker" : "with no target");
  note("dropped", tied_, "whose two replies are the same");
  note("dropped", cut_to_a_tie_, "whose two replies are the same within " + limit);
  note("skipped", bad_, "as bad");

  if (dataset.size() == 0) {
    const bool too_short = !too_long_.empty() || !cut_to_nothing_.empty() || !cut_to_a_tie_.empty();
    throw InputError("{}: no example is left: {}. {}", section_, fmt::join(losses, "; "),
                     too_short ? "Raise model.max_seq_length" : "Mend the rows");
  }
  if (!losses.empty()) notes.warn("{}: {}", section_, fmt::join(losses, "; "));
  if (!split_.empty()) notes.info("{}: split {}", section_, split_.summary("longer than " + limit));
  remarks_.report(section_, notes);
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
