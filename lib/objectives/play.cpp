#include "objectives/play.hpp"

#include <algorithm>
#include <utility>

#include "parallel/failure.hpp"

namespace ftune {
namespace {

// A group is parted where its episodes' prompts differ.
std::vector<Request> requests_for(const Episodes& episodes, std::span<const Request> groups) {
  std::vector<Request> requests;
  std::int64_t index = 0;
  for (const Request& group : groups) {
    for (std::int64_t member = 0; member < group.count; ++member) {
      const std::vector<TokenId>& prompt = episodes[index++].prompt_ids;
      if (member == 0 || prompt != requests.back().prompt)
        requests.push_back({prompt, 0, group.key, group.first + member});
      ++requests.back().count;
    }
  }
  return requests;
}

std::vector<Played> one_by_one(std::optional<Completions> groups) {
  if (!groups) throw Abandoned();
  std::vector<Played> all;
  for (std::vector<Completion>& group : *groups) {
    for (Completion& completion : group) all.push_back({std::move(completion)});
  }
  return all;
}

// The one list of what ranks exchange.
template <typename Whole, typename Visit>
void for_each_field(Whole& played, const Visit& visit) {
  const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
  auto& [ids, log_probabilities, finished, text, is_sampled] = played.completion;
  visit_all(ids, log_probabilities, finished, text, is_sampled);
  if (!played.episode) return;
  auto& [prompt_ids, prompt, observation, schemas, messages, ending, turns, calls, errors, rewards,
         environment] = *played.episode;
  visit_all(prompt_ids, prompt, observation, schemas, messages, ending, turns, calls, errors,
            rewards, environment);
}

}  // namespace

RandomKey key_for_row(RandomKey step, std::span<const std::int64_t> indices, std::int64_t place) {
  const RandomKey key = step.with(indices[place]);
  const std::int64_t earlier = std::ranges::count(indices.first(place), indices[place]);
  return earlier == 0 ? key : key.with("again").with(earlier);
}

Episodes begin_episodes(const Agent& agent, const Dataset& prompts,
                        std::span<const std::int64_t> indices, std::span<const Request> groups,
                        Episodes::Rules rules, const std::function<bool()>& abandon) {
  std::vector<tools::Opening> openings;
  for (const Request& group : groups) {
    for (std::int64_t member = group.first; member < group.first + group.count; ++member)
      openings.push_back({Json::parse(prompts.row(indices[openings.size()])), group.key, member});
  }
  rules.check = [abandon] {
    if (abandon()) throw Abandoned();
  };
  Episodes episodes(agent, std::move(openings), std::move(rules));
  for (std::int64_t i = 0; i < std::ssize(indices); ++i) {
    const std::int64_t length = std::ssize(episodes[i].prompt_ids);
    if (length <= agent.longest_prompt()) continue;
    throw Error(
        "{}: with its tools and the environment's text, the prompt has {} tokens, but the plan has "
        "room for {}. Raise grpo.max_prompt_length",
        prompts[indices[i]].source, length, agent.longest_prompt());
  }
  return episodes;
}

std::vector<Played> play(Rollout& rollout, std::span<const Request> groups,
                         const Sampling& sampling, const std::function<bool()>& abandon,
                         const Listener& listener) {
  return one_by_one(rollout.generate(groups, sampling, abandon, listener));
}

std::vector<Played> play(Rollout& rollout, Episodes& episodes, std::span<const Request> groups,
                         Sampling sampling, const std::function<bool()>& abandon) {
  const std::vector<Request> requests = requests_for(episodes, groups);
  std::vector<std::int64_t> firsts{0};
  for (const Request& request : requests) firsts.push_back(firsts.back() + request.count);
  const auto hear = [&](std::int64_t request, std::int64_t member, const Completion& completion) {
    return episodes.hear(firsts[request] + member, completion.ids);
  };
  const auto answer = [&](std::int64_t request, std::int64_t member) {
    return episodes.answer(firsts[request] + member);
  };
  sampling.stop_ids.push_back(episodes.chat().end_of_calls());
  const Partner partner{hear, answer, episodes.agent().recipe().overlap_tokens};
  std::vector<Played> all = one_by_one(rollout.generate(requests, sampling, abandon, {}, partner));

  for (std::int64_t index = 0; const Played& played : all) {
    const Completion& completion = played.completion;
    const bool met_a_stop_string =
        completion.finished && std::ranges::count(sampling.stop_ids, completion.ids.back()) == 0;
    episodes.end(
        index++, completion.ids,
        met_a_stop_string ? std::optional<std::string_view>(completion.text) : std::nullopt);
  }
  for (std::size_t index = 0; Episode& episode : episodes.finish())
    all[index++].episode = std::move(episode);
  return all;
}

// As CBOR, which holds a NaN, and keeps the order of a message's keys.
std::vector<Played> all_gather(const World& world, std::span<const Played> own) {
  Json packed = Json::array();
  for (const Played& played : own) {
    Json& fields = packed.emplace_back(Json::array({played.episode.has_value()}));
    for_each_field(played, [&](const auto& field) { fields.push_back(Json(field)); });
  }
  std::string own_bytes;
  Json::to_cbor(packed, own_bytes);

  std::vector<Played> all;
  for (const std::string& bytes : world.all_gather(own_bytes)) {
    for (const Json& fields : Json::from_cbor(bytes)) {
      Played& played = all.emplace_back();
      auto next = fields.begin();
      if (next->get<bool>()) played.episode.emplace();
      for_each_field(played, [&]<typename Field>(Field& field) { field = (++next)->get<Field>(); });
    }
  }
  return all;
}

}  // namespace ftune
