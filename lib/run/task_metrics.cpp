#include "run/task_metrics.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "data/files/column_profile.hpp"
#include "data/generated.hpp"
#include "data/pictures/thumbnails.hpp"
#include "data/questions.hpp"
#include "planner/planner.hpp"
#include "recipe/scores.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::int64_t kRepliesWithThumbnails = 64;  // Spread evenly over the rows.

// As `ftune generate` samples from the result.
Sampling greedy(const Setup& setup, const Tokenizer& tokenizer) {
  Sampling sampling{.max_new_tokens = setup.max_new_tokens(),
                    .temperature = 0,
                    .stop_ids = setup.source.stop_ids,
                    .shows_special = true,
                    .survives_faults = true};
  std::vector<TokenId>& stops = sampling.stop_ids;
  stops.insert(stops.end(), setup.data.turn_end_ids.begin(), setup.data.turn_end_ids.end());
  if (const auto eos = tokenizer.eos()) stops.push_back(*eos);
  return sampling;
}

bool reads_column(const RewardRecipe& metric) {
  return metric.type == RewardType::exact_match || metric.type == RewardType::number_match ||
         metric.type == RewardType::math_match;
}

std::string label_in(const Json& cell) {
  return cell.is_string() ? std::string(trim(cell.get_ref<const std::string&>())) : cell.dump();
}

// NaN if the metric applies to none.
double mean_score(const std::vector<Json>& replies, const std::string& name) {
  double sum = 0;
  double count = 0;
  for (const Json& reply : replies) {
    const Json& score = reply["scores"][name];
    if (score.is_null()) continue;
    sum += score.get<double>();
    ++count;
  }
  return count > 0 ? sum / count : NAN;
}

}  // namespace

TaskMetrics::TaskMetrics(const Setup& setup, const Engine& engine)
    : setup_(&setup),
      engine_(&engine),
      questions_(&setup.data.questions.value()),
      tokenizer_(Tokenizer::load(setup.source.text_folder)),
      sampling_(greedy(setup, tokenizer_)),
      rollout_(engine.model(), setup.meta_model, rollout_shape(setup), engine.memory(),
               &tokenizer_) {
  const std::vector<RewardRecipe>& metrics = setup.recipe.evaluation.metrics;
  if (const auto found = std::ranges::find_if(metrics, reads_column); found != metrics.end())
    judge_ = &*found;
  if (judge_ != nullptr && judge_->type == RewardType::exact_match) find_labels();
}

Json TaskMetrics::expected(const Json& row) const {
  return row.value(judge_ != nullptr ? judge_->column : kOwnReplyColumn, Json());
}

void TaskMetrics::find_labels() {
  ColumnProfile column;
  for (std::int64_t i = 0; i < questions_->size(); ++i) {
    const Json cell = expected(Json::parse(questions_->row(i)));
    if (cell.is_structured()) return;
    if (!cell.is_null()) column.add(label_in(cell));
  }
  if (!column.holds_labels()) return;
  for (const auto& [label, count] : column.values()) labels_.push_back(label);
}

// Null if the reply is none of the labels.
Json TaskMetrics::predicted_label(const Json& reply) const {
  if (reply["scores"][judge_->name] == 1) return label_in(reply["expected"]);
  const auto plain = [&](std::string_view text) {
    return judge_->ignore_case ? lower_case(trim(text)) : std::string(trim(text));
  };
  const auto found = std::ranges::find(
      labels_, plain(answer_of(reply["reply"].get_ref<const std::string&>())), plain);
  return found == labels_.end() ? Json() : Json(*found);
}

std::vector<Played> TaskMetrics::reply(std::int64_t first, std::int64_t end, const Step& step) {
  const World& world = engine_->world();
  const auto start_of = [&](std::int64_t rank) {
    return first + (end - first) * rank / world.size();
  };
  const RandomKey key = RandomKey(setup_->recipe.seed).with("validation");  // For an environment.
  std::vector<std::int64_t> indices;
  std::vector<Request> requests;
  for (std::int64_t i = start_of(world.rank()); i < start_of(world.rank() + 1); ++i) {
    indices.push_back(i);
    Example question = (*questions_)[i];
    requests.push_back({.prompt = std::move(question.ids),
                        .key = key.with(i),
                        .pictures = std::move(question.pictures)});
  }
  std::vector<Played> own;
  engine_->together([&] {
    if (!setup_->agent) {
      own = play(rollout_, requests, sampling_, step.abandon);
      return;
    }
    Episodes episodes = begin_episodes(
        *setup_->agent, *questions_, indices, requests,
        {.for_validation = true, .max_tokens = sampling_.max_new_tokens}, step.abandon);
    own = play(rollout_, episodes, requests, sampling_, step.abandon);
  });
  return all_gather(world, own);
}

// The completions are for the questions that `replies` doesn't have yet.
void TaskMetrics::score(std::span<const Played> completions, const Step& step,
                        std::vector<Json>& replies) const {
  const std::size_t first = replies.size();
  std::vector<Attempt> whole;    // As an objective's rewards see them.
  std::vector<Attempt> answers;  // As a row's own reply is written.
  for (const auto& [completion, episode] : completions) {
    const std::int64_t index = std::ssize(replies);
    const std::string_view row = questions_->row(index);
    const Json columns = Json::parse(row);
    replies.push_back({{"source", (*questions_)[index].source},
                       {"prompt", episode ? episode->prompt : columns["prompt"]},
                       {"expected", expected(columns)}});
    if (index * kRepliesWithThumbnails % questions_->size() < kRepliesWithThumbnails)
      add_thumbnails(replies.back(), (*questions_)[index].pictures);
    const std::vector<TokenId>& ids = completion.ids;
    if (episode) {
      answers.push_back(whole.emplace_back(episode->attempt(row, ids)));
      ReplyColumns(1).write(replies.back(), episode->last_content(), episode->ending == "reply");
      Json& summary = replies.back()[ReplyColumns(1).episode] = episode->summary();
      summary["tools"] = episode->schemas;
      continue;
    }
    const auto said = std::span(ids).first(ids.size() - (completion.finished ? 1 : 0));
    whole.push_back(
        {.row = row, .text = tokenizer_.decode(said, /*skip_special=*/true), .ids = ids});
    answers.push_back({.row = row, .text = answer_of(completion.text), .ids = ids});
    ReplyColumns(1).write(replies.back(), completion.text, completion.finished);
  }
  for (std::size_t number = 0; const RewardRecipe& metric : setup_->recipe.evaluation.metrics) {
    const auto scores = setup_->metrics[number++]->score(
        metric.type == RewardType::exact_match ? answers : whole, step.number, step.abandon);
    if (!scores) throw Abandoned();
    for (std::size_t i = first; const std::optional<double>& one : scores->front())
      replies[i++]["scores"][metric.name] = one ? Json(*one) : Json();
  }
  for (Json& reply : std::span(replies).subspan(first)) {
    if (labels_.empty() || reply["scores"][judge_->name].is_null()) continue;
    Json label = predicted_label(reply);
    reply["predicted"] = std::move(label);
  }
}

TaskMetrics::Result TaskMetrics::measure(const Step& step) {
  constexpr std::int64_t kAtOnce = 512;
  const World& world = engine_->world();
  const std::int64_t count = questions_->size();
  Result result;
  std::int64_t cut_off = 0;
  for (std::int64_t first = 0; first < count; first += kAtOnce) {
    log::status(fmt::format("Replying to validation rows: {} of {} done", first, count));
    const std::vector<Played> completions = reply(first, std::min(first + kAtOnce, count), step);
    cut_off += std::ranges::count_if(completions,
                                     [](const Played& each) { return !each.completion.finished; });
    world.on_leader([&] { score(completions, step, result.replies); });
  }
  log::status("");
  if (cut_off > 0) {
    log::info("Replies to {} of {} were cut off at evaluation.max_new_tokens, {}",
              human_count(cut_off), count_of(count, "validation row"), sampling_.max_new_tokens);
  }
  for (const RewardRecipe& metric : setup_->recipe.evaluation.metrics)
    result.means.push_back({score_of(metric).field, mean_score(result.replies, metric.name)});
  return result;
}

}  // namespace ftune
