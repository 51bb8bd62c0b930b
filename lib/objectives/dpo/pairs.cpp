#include "objectives/dpo/pairs.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <ranges>
#include <utility>

#include "engine/faults.hpp"
#include "model/token_work.hpp"
#include "model/vision/tower.hpp"
#include "plan/balance.hpp"

namespace ftune {
namespace {

// Nothing predicts the first token, and a picture's are never targets.
std::vector<std::uint8_t> all_text_of(const Example& example) {
  std::vector<std::uint8_t> is_text(example.ids.size(), 1);
  is_text.front() = 0;
  for (const Picture& picture : example.pictures)
    std::fill(is_text.begin() + picture.begin, is_text.begin() + picture.end, 0);
  return is_text;
}

}  // namespace

Pairs::Pairs(const Dataset& dataset, std::span<const std::int64_t> indices, bool reads_whole,
             const Engine& engine)
    : engine_(&engine) {
  for (std::size_t i = 0; i < indices.size(); i += 2) {
    Example chosen = dataset[indices[i]];
    Example rejected = dataset[indices[i + 1]];
    const PairShape shape(chosen, rejected);
    std::vector<std::uint8_t> is_scored = reads_whole ? all_text_of(chosen) : chosen.is_target;
    scored_.push_back({{static_cast<double>(chosen.target_count())},
                       {static_cast<double>(rejected.target_count())},
                       {static_cast<double>(std::ranges::count(is_scored, 1))}});
    pairs_.push_back({std::move(chosen), std::move(rejected), shape, std::move(is_scored)});
  }
}

std::int64_t Pairs::tokens() const {
  std::int64_t tokens = 0;
  for (const Pair& pair : pairs_) tokens += pair.shape.tokens;
  return tokens;
}

std::int64_t Pairs::targets() const {
  double targets = 0;
  for (const ScoredPair& pair : scored_) targets += pair.whole.count + pair.rejected.count;
  return static_cast<std::int64_t>(targets);
}

Pairs::Numbers Pairs::own_share() const {
  std::vector<double> costs;
  costs.reserve(pairs_.size());
  for (const Pair& pair : pairs_) {
    costs.push_back(cost_of(pair.shape.tokens, 0, engine_->model().description.width) +
                    cost_of_pictures(engine_->model(), pair.chosen.pictures));
  }
  return balance_over_ranks(costs, engine_->world().rank_info());
}

void Pairs::prefetch(Needed when) const {
  if (!engine_->model().tower) return;
  std::vector<Picture> pictures;
  for (const std::int64_t number : own_share()) {
    for (const Example* example : {&pairs_[number].chosen, &pairs_[number].rejected})
      std::ranges::copy(example->pictures, std::back_inserter(pictures));
  }
  engine_->model().tower->prefetch(std::move(pictures), when);
}

// A pair has fewer than three keys for each token, so the limit on keys never binds.
std::vector<Pairs::Numbers> Pairs::micro_batches() const {
  prefetch(Needed::now);
  const Numbers own = own_share();
  std::vector<std::int64_t> lengths;
  for (const std::int64_t number : own) lengths.push_back(pairs_[number].shape.tokens);
  Chunking in_pairs = engine_->chunking();
  in_pairs.most_examples /= 2;
  std::vector<Numbers> parts;
  for (const auto [first, count] : cut(lengths, in_pairs))
    parts.emplace_back(own.begin() + first, own.begin() + first + count);
  return parts;
}

Batch Pairs::batch(const Numbers& numbers) const {
  std::vector<Branch> branches;
  for (const std::int64_t number : numbers) {
    const Pair& pair = pairs_[number];
    const std::span chosen(pair.chosen.ids);
    const std::span rejected(pair.rejected.ids);
    const std::int64_t prompt = pair.shape.prompt;
    branches.push_back(
        {chosen.first(prompt), chosen.subspan(prompt), pair.is_scored, pair.chosen.pictures});
    branches.push_back({(prompt > 1 ? chosen : rejected).first(prompt), rejected.subspan(prompt),
                        pair.rejected.is_target, pair.rejected.pictures});
  }
  return pack_shared(branches, engine_->model().device());
}

void Pairs::take_scores(const Numbers& numbers, const Tensor& log_probabilities) {
  TargetScores scores(log_probabilities);
  for (const std::int64_t number : numbers) {
    const Pair& pair = pairs_[number];
    auto& [chosen, rejected, whole] = scored_[number];
    chosen.sum = rejected.sum = whole.sum = 0;
    for (std::size_t i = 0; i < pair.is_scored.size(); ++i) {
      if (pair.is_scored[i] == 0) continue;
      const double score = scores.take();
      whole.sum += score;
      if (pair.chosen.is_target[i] != 0) chosen.sum += score;
    }
    for (std::int64_t left = pair.rejected.target_count(); left > 0; --left)
      rejected.sum += scores.take();
  }
}

std::vector<float> Pairs::gradients(const Numbers& numbers, const PairLoss& loss) const {
  std::vector<float> by_target;
  for (const std::int64_t number : numbers) {
    const Pair& pair = pairs_[number];
    const PairTerm term = loss.term(scored_[number]);
    for (std::size_t i = 0; i < pair.is_scored.size(); ++i) {
      if (pair.is_scored[i] == 0) continue;
      by_target.push_back(
          static_cast<float>(term.by_whole + (pair.chosen.is_target[i] != 0 ? term.by_chosen : 0)));
    }
    by_target.insert(by_target.end(), pair.rejected.target_count(),
                     static_cast<float>(term.by_rejected));
  }
  return by_target;
}

void Pairs::pool(const std::vector<Numbers>& own) {
  std::vector<double> sums(3 * scored_.size());
  for (const std::int64_t number : std::views::join(own)) {
    const auto& [chosen, rejected, whole] = scored_[number];
    std::ranges::copy(std::array{chosen.sum, rejected.sum, whole.sum}, sums.begin() + 3 * number);
  }
  add_up_ranks(sums, *engine_);
  auto next = sums.begin();
  for (auto& [chosen, rejected, whole] : scored_) {
    for (ScoredTokens* tokens : {&chosen, &rejected, &whole}) tokens->sum = *next++;
  }
}

std::vector<double> Pairs::score() {
  const std::vector<Numbers> parts = micro_batches();
  engine_->score_step(std::ssize(parts), [&](std::int64_t i) {
    take_scores(parts[i], engine_->score(batch(parts[i])));
  });
  pool(parts);
  std::vector<double> sums;
  for (const ScoredPair& pair : scored_)
    sums.insert(sums.end(), {pair.chosen.sum, pair.rejected.sum});
  return sums;
}

void Pairs::set_reference(std::span<const double> by_example) {
  for (std::size_t i = 0; i < scored_.size(); ++i) {
    scored_[i].chosen.reference = by_example[2 * i];
    scored_[i].rejected.reference = by_example[2 * i + 1];
  }
}

void Pairs::accumulate(const PairLoss& loss, const Tensor& loss_scale) {
  const std::vector<Numbers> parts = micro_batches();
  engine_->accumulate_step(std::ssize(parts), [&](std::int64_t i) {
    engine_->accumulate_jointly(batch(parts[i]), [&](const Tensor& log_probabilities) {
      take_scores(parts[i], log_probabilities);
      return token_gradients(gradients(parts[i], loss), loss_scale);
    });
  });
  pool(parts);
}

// A pair that isn't finite under its loss isn't so under cross-entropy either.
std::vector<Fault> Pairs::find_faults(const Tensor& loss_scale) const {
  const Tensor each = loss_scale / -static_cast<double>(targets());
  const auto evenly = [&](const Tensor& chunk, std::int64_t /*first*/) {
    return each.expand_as(chunk);
  };
  std::vector<Fault> faults;
  for (std::int64_t number = 0; number < std::ssize(pairs_); ++number) {
    if (const auto place = find_fault(*engine_, batch({number}), evenly))
      faults.push_back({pairs_[number].chosen.source, *place});
  }
  return faults;
}

}  // namespace ftune
