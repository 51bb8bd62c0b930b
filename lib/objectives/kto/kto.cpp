#include "objectives/kto/kto.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "data/replies.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Numbers = Examples::Numbers;

// Sets `sums` for each of a micro-batch's examples.
void take_sums(const Examples& examples, const Numbers& part, const Tensor& log_probabilities,
               std::vector<double>& sums) {
  TargetScores scores(log_probabilities);
  for (const std::int64_t number : part) {
    for (std::int64_t left = examples.all()[number].target_count(); left > 0; --left)
      sums[number] += scores.take();
  }
}

// In the micro-batches of training, so that equal weights give a log-ratio of exactly 0.
std::vector<double> score(const Examples& examples, const Engine& engine) {
  const std::vector<Numbers> parts = examples.micro_batches(engine);
  std::vector<double> sums(examples.all().size());
  engine.score_step(std::ssize(parts), [&](std::int64_t i) {
    take_sums(examples, parts[i], engine.score(examples.training_batch(parts[i], engine)), sums);
  });
  add_up_ranks(sums, engine);
  return sums;
}

// A reply of several turns may have pictures between them. Gives `joined`, from `prompt` on, those
// of `other` from `first` up to `end`. Returns an end that cuts none.
std::int64_t take_pictures(Example& joined, std::int64_t prompt, const Example& other,
                           std::int64_t first, std::int64_t end) {
  std::erase_if(joined.pictures, [&](const Picture& picture) { return picture.begin >= prompt; });
  const auto shift = static_cast<std::int32_t>(prompt - first);
  for (const Picture& picture : other.pictures) {
    if (picture.begin < first) continue;
    if (picture.end > end) return std::min<std::int64_t>(end, picture.begin);
    Picture& moved = joined.pictures.emplace_back(picture);
    moved.begin += shift;
    moved.end += shift;
    for (PictureView& view : moved.views) view.first_token += shift;
  }
  return end;
}

// Each prompt with the reply before its own, as in TRL; but not with the other one of its pair.
Examples with_swapped_replies(const std::vector<Example>& examples, std::int64_t max_length) {
  const std::size_t count = examples.size();
  std::vector<Example> swapped = examples;
  for (std::size_t i = 0; i < count; ++i) {
    Example& joined = swapped[i];
    const bool follows_twin = examples[(i + count - 1) % count].source == joined.source;
    const Example& other = examples[(i + 2 * count - (follows_twin ? 2 : 1)) % count];
    const std::int64_t prompt = prompt_length(joined);
    const std::int64_t first = prompt_length(other);
    const std::int64_t end = take_pictures(
        joined, prompt, other, first, std::min(std::ssize(other.ids), first + max_length - prompt));
    const auto replace_reply = [&](auto& own, const auto& others) {
      own.resize(prompt);
      own.insert(own.end(), others.begin() + first, others.begin() + end);
    };
    replace_reply(joined.ids, other.ids);
    replace_reply(joined.is_target, other.is_target);
  }
  return Examples(std::move(swapped));
}

void mention_balance(const Dataset& dataset, const KtoRecipe& recipe) {
  constexpr double kMostUneven = 1.5;
  std::int64_t good = 0;
  for (std::int64_t i = 0; i < dataset.size(); ++i) good += dataset.row(i) == kDesirable ? 1 : 0;
  const std::int64_t bad = dataset.size() - good;
  const std::string counts = fmt::format("dataset: {} of the replies are good and {} bad",
                                         human_count(good), human_count(bad));
  if (good == 0 || bad == 0)
    return log::warn("{}. KTO learns little from one kind alone; check the labels", counts);
  const double ratio = recipe.desirable_weight * static_cast<double>(good) /
                       (recipe.undesirable_weight * static_cast<double>(bad));
  if (std::max(ratio, 1 / ratio) <= kMostUneven) return log::info("{}", counts);
  log::warn("{}, so one kind outweighs the other. `kto.{}_weight: {:.3g}` would even them out",
            counts, ratio > 1 ? kUndesirable : kDesirable,
            ratio > 1 ? recipe.undesirable_weight * ratio : recipe.desirable_weight / ratio);
}

}  // namespace

struct Kto::Reply {
  bool is_good;
  double reference;
  double baseline;
  double sum = 0;

  // How far it is on its own side of the baseline.
  double lead() const { return (is_good ? 1 : -1) * (sum - reference - baseline); }
  double weight(const KtoRecipe& recipe) const {
    return is_good ? recipe.desirable_weight : recipe.undesirable_weight;
  }
  double loss(const KtoRecipe& recipe) const {
    return weight(recipe) * sigmoid(-recipe.beta * lead());
  }
  // By `sum`.
  double gradient(const KtoRecipe& recipe) const {
    return (is_good ? -1 : 1) * recipe.beta * loss(recipe) * sigmoid(recipe.beta * lead());
  }
};

Kto::Kto(const Setup& setup, const Engine& engine, const std::optional<Path>& saved)
    : setup_(&setup),
      recipe_(&setup.recipe.kto.value()),
      reference_(setup, engine.model(), saved),
      replies_(setup.data, setup.schedule, setup.recipe.seed) {
  if (!saved && engine.model().tuning.training && engine.world().leads())
    mention_balance(setup.data.train, *recipe_);
}

double Kto::baseline(const Examples& examples, const Engine& engine) const {
  if (recipe_->loss_type != KtoLoss::kto) return 0;
  const Examples swapped =
      with_swapped_replies(examples.all(), setup_->recipe.model.max_seq_length);
  const auto total = [&] {
    const std::vector<double> sums = score(swapped, engine);
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  };
  double log_ratios = total();
  reference_.policy().stand_in([&] { log_ratios -= total(); });
  return std::max(log_ratios / static_cast<double>(examples.all().size()), 0.0);  // NaN stays.
}

std::vector<Kto::Reply> Kto::replies_of(const Dataset& dataset,
                                        std::span<const std::int64_t> indices,
                                        const Examples& examples, const Engine& engine) {
  const std::vector<double> references =
      reference_.of(dataset, indices, [&] { return score(examples, engine); });
  const double common = baseline(examples, engine);
  std::vector<Reply> replies;
  replies.reserve(indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i)
    replies.push_back({dataset.row(indices[i]) == kDesirable, references[i], common});
  return replies;
}

double Kto::mean_loss(std::span<const Reply> replies) const {
  double total = 0;
  for (const Reply& reply : replies) total += reply.loss(*recipe_);
  return total / static_cast<double>(replies.size());
}

RewardMetrics Kto::measure_rewards(std::span<const Reply> replies) const {
  const auto mean_reward = [&](bool of_good) {
    double total = 0;
    for (const Reply& reply : replies)
      total += reply.is_good == of_good ? reply.sum - reply.reference : 0;
    return recipe_->beta * total /
           static_cast<double>(std::ranges::count(replies, of_good, &Reply::is_good));
  };
  const auto right =
      std::ranges::count_if(replies, [](const Reply& reply) { return reply.lead() > 0; });
  return {static_cast<double>(right) / static_cast<double>(replies.size()), mean_reward(true),
          mean_reward(false)};
}

StepLoss Kto::accumulate(const Engine& engine, const Step& step) {
  const Numbers indices = setup_->schedule.examples_of(step.number);
  const Examples examples(setup_->data.train, indices);
  std::vector<Reply> replies = replies_of(setup_->data.train, indices, examples, engine);

  const std::vector<Numbers> parts = examples.micro_batches(engine);
  std::vector<double> sums(replies.size());
  const auto gradients_of = [&](const Numbers& part, const Tensor& log_probabilities) {
    take_sums(examples, part, log_probabilities, sums);
    std::vector<float> by_target;
    for (const std::int64_t number : part) {
      replies[number].sum = sums[number];
      const double gradient =
          replies[number].gradient(*recipe_) / static_cast<double>(replies.size());
      by_target.insert(by_target.end(), examples.all()[number].target_count(),
                       static_cast<float>(gradient));
    }
    return token_gradients(by_target, step.loss_scale);
  };
  engine.accumulate_step(std::ssize(parts), [&](std::int64_t i) {
    engine.accumulate_jointly(examples.training_batch(parts[i], engine),
                              [&](const Tensor& scores) { return gradients_of(parts[i], scores); });
  });
  add_up_ranks(sums, engine);
  for (std::size_t i = 0; i < replies.size(); ++i) replies[i].sum = sums[i];

  StepLoss result{.loss = step.loss_scale.new_full({}, mean_loss(replies), at::kDouble),
                  .tokens = examples.tokens(),
                  .target_tokens = examples.targets(),
                  .metrics = measure_rewards(replies).of_step()};
  if (recipe_->loss_type == KtoLoss::kto)
    result.metrics.push_back({"kl", replies.front().baseline});
  return result;
}

double Kto::validate(const Engine& engine, const Step& /*step*/) {
  const Dataset& dataset = setup_->data.validation.value();
  std::vector<Reply> all;
  double baselines = 0;
  for (const Numbers& run : runs_of(dataset)) {
    const Examples examples(dataset, run);
    std::vector<Reply> replies = replies_of(dataset, run, examples, engine);
    const std::vector<double> sums = score(examples, engine);
    for (std::size_t i = 0; i < replies.size(); ++i) {
      replies[i].sum = sums[i];
      baselines += replies[i].baseline;
    }
    all.insert(all.end(), replies.begin(), replies.end());
  }
  // The last run may be too short for a baseline of its own.
  for (Reply& reply : all) reply.baseline = baselines / static_cast<double>(all.size());
  validated_ = measure_rewards(all);
  return mean_loss(all);
}

}  // namespace ftune
