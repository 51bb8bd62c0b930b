#include "objectives/grpo/round.hpp"

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PolicyMetrics, reward, by_name, completion_length,
                                   truncated_share, flat_group_share, logprob_gap)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Sample, ids, finished, advantage, sampled, old,
                                                reference, is_target)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Group, source, prompt, samples, example)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Round, groups, metrics)

std::vector<NamedValue> PolicyMetrics::listed() const {
  std::vector<NamedValue> all{{"reward", reward}};
  for (const auto& [name, value] : by_name) all.push_back({name, value});
  all.insert(all.end(), {{"kl", kl},
                         {"completion_length", completion_length},
                         {"truncated_share", truncated_share},
                         {"flat_group_share", flat_group_share},
                         {"clipped_share", clipped_share},
                         {"logprob_gap", logprob_gap}});
  return all;
}

std::string round_bytes(const Round& round) {
  std::string bytes;
  nlohmann::json::to_cbor(round, bytes);
  return bytes;
}

Round parse_round(std::string_view bytes) { return nlohmann::json::from_cbor(bytes); }

Round read_round(const Path& file) {
  try {
    return parse_round(read_file(file));
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{}: {}", file.string(), describe(error));
  }
}

void find_pictures(Round& round, const Dataset& prompts) {
  for (Group& group : round.groups) {
    if (group.example < 0) continue;
    Example example = group.example < prompts.size() ? prompts[group.example] : Example();
    if (example.ids != group.prompt || example.source != group.source) {
      round = {};  // The data has changed, so the step samples anew.
      return;
    }
    group.pictures = std::move(example.pictures);
  }
}

}  // namespace ftune
