#include "objectives/distill/sampler.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>

#include "objectives/play.hpp"
#include "planner/planner.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

std::optional<Tokenizer> tokenizer_in(const Path& folder) {
  if (!exists(folder / "tokenizer.json")) return std::nullopt;
  return Tokenizer::load(folder);
}

Sampling sampling_of(const Setup& setup, const std::optional<Tokenizer>& tokenizer) {
  const DistillRecipe& recipe = setup.recipe.distill.value();
  Sampling sampling{.max_new_tokens = recipe.max_completion_length,
                    .temperature = recipe.temperature,
                    .top_k = recipe.top_k,
                    .top_p = recipe.top_p,
                    .stop_ids = setup.source.stop_ids,
                    .survives_faults = true};
  std::vector<TokenId>& stops = sampling.stop_ids;
  stops.insert(stops.end(), setup.data.turn_end_ids.begin(), setup.data.turn_end_ids.end());
  if (const auto eos = tokenizer ? tokenizer->eos() : std::nullopt) stops.push_back(*eos);
  return sampling;
}

// What comes before its last run of targets; or all of it, if it is a prompt already.
Example prompt_of(Example row) {
  const auto backwards = std::views::reverse(row.is_target);
  if (const auto last = std::ranges::find(backwards, 1); last != backwards.end())
    row.ids.resize(backwards.end() - std::ranges::find(last, backwards.end(), 0));
  row.is_target.assign(row.ids.size(), 0);
  return row;
}

// The teacher can't read on past an id that only pads the student's table. The last token is never
// read, so any other can stand for it.
void end_within(std::vector<TokenId>& ids, std::int64_t vocabulary) {
  const auto stray = std::ranges::find_if(ids, [&](TokenId id) { return id >= vocabulary; });
  if (stray == ids.end()) return;
  *stray = 0;
  ids.erase(stray + 1, ids.end());
}

}  // namespace

ReplySampler::ReplySampler(const Setup& setup, const Engine& engine)
    : engine_(&engine),
      vocabulary_(setup.vocabulary()),
      tokenizer_(tokenizer_in(setup.source.text_folder)),
      sampling_(sampling_of(setup, tokenizer_)),
      rollout_(engine.model(), setup.meta_model, rollout_shape(setup), engine.memory(), nullptr) {}

std::vector<Completion> ReplySampler::complete(std::span<const Request> requests,
                                               const Step& step) {
  const World& world = engine_->world();
  const std::int64_t first = std::ssize(requests) * world.rank() / world.size();
  const std::int64_t end = std::ssize(requests) * (world.rank() + 1) / world.size();
  Json own = Json::array();
  engine_->together([&] {
    const auto groups =
        rollout_.generate(requests.subspan(first, end - first), sampling_, step.abandon);
    if (!groups) throw Abandoned();
    for (const auto& group : *groups) own.push_back({group.front().ids, group.front().finished});
  });
  std::vector<Completion> all;
  for (const std::string& text : world.all_gather(own.dump())) {
    for (const Json& one : Json::parse(text))
      all.push_back({.ids = one[0].get<std::vector<TokenId>>(), .finished = one[1].get<bool>()});
  }
  return all;
}

std::string ReplySampler::text_of(std::span<const TokenId> ids) const {
  return tokenizer_ ? tokenizer_->decode(ids) : fmt::to_string(fmt::join(ids, " "));
}

ReplySampler::Samples ReplySampler::sample(const Dataset& rows,
                                           std::span<const std::int64_t> indices, RandomKey key,
                                           const Step& step) {
  Samples samples;
  std::vector<Request> requests;
  for (const std::int64_t index : indices) {
    samples.examples.push_back(prompt_of(rows[index]));
    requests.push_back({.prompt = samples.examples.back().ids,
                        .key = key_for_row(key, indices, std::ssize(requests))});
  }
  std::vector<Completion> completions = complete(requests, step);

  double tokens = 0;
  double truncated = 0;
  for (std::size_t i = 0; i < completions.size(); ++i) {
    Example& example = samples.examples[i];
    std::vector<TokenId>& ids = completions[i].ids;
    if (engine_->world().leads()) {
      const Json line{{"step", step.number},
                      {"source", example.source},
                      {"prompt", text_of(example.ids)},
                      {"completion", text_of(ids)},
                      {"tokens", ids.size()},
                      {"finished", completions[i].finished}};
      samples.lines += line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
    }
    tokens += static_cast<double>(ids.size());
    truncated += completions[i].finished ? 0 : 1;
    end_within(ids, vocabulary_);
    example.ids.insert(example.ids.end(), ids.begin(), ids.end());
    example.is_target.resize(example.ids.size(), 1);
  }
  const auto count = static_cast<double>(completions.size());
  samples.metrics = {{"completion_length", tokens / count}, {"truncated_share", truncated / count}};
  return samples;
}

}  // namespace ftune
