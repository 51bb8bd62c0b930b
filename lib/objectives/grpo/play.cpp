#include "objectives/grpo/play.hpp"

#include <algorithm>
#include <utility>

namespace ftune {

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

std::optional<std::vector<Completion>> play(Rollout& rollout, Episodes& episodes,
                                            std::span<const Request> requests, Sampling sampling,
                                            const std::function<bool()>& abandon) {
  std::vector<std::int64_t> firsts{0};
  for (const Request& request : requests) firsts.push_back(firsts.back() + request.count);
  const Partner partner{
      .hear =
          [&](std::int64_t request, std::int64_t member, const Completion& completion) {
            return episodes.hear(firsts[request] + member, completion.ids);
          },
      .answer = [&](std::int64_t request,
                    std::int64_t member) { return episodes.answer(firsts[request] + member); },
      .overlap = episodes.agent().recipe().overlap_tokens};
  sampling.stop_ids.push_back(episodes.chat().end_of_calls());
  std::optional<Completions> groups = rollout.generate(requests, sampling, abandon, {}, partner);
  if (!groups) return std::nullopt;

  std::vector<Completion> all;
  for (std::vector<Completion>& group : *groups) {
    for (Completion& completion : group) {
      const bool met_a_stop_string =
          completion.finished && std::ranges::count(sampling.stop_ids, completion.ids.back()) == 0;
      episodes.end(
          std::ssize(all), completion.ids,
          met_a_stop_string ? std::optional<std::string_view>(completion.text) : std::nullopt);
      all.push_back(std::move(completion));
    }
  }
  return all;
}

}  // namespace ftune
