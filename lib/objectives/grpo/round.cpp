#include "objectives/grpo/round.hpp"

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PolicyMetrics, reward, by_name, completion_length,
                                   truncated_share, flat_group_share, logprob_gap)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Sample, ids, finished, advantage, sampled, old,
                                                reference, is_target)

void to_json(nlohmann::json& json, const Group& group) {
  json = {{"source", group.source}, {"prompt", group.prompt}, {"samples", group.samples}};
  if (!group.pictures.empty()) json["example"] = group.example;
  for (const Picture& picture : group.pictures) json["pictures"].push_back(picture.digest);
}

void from_json(const nlohmann::json& json, Group& group) {
  json.at("source").get_to(group.source);
  json.at("prompt").get_to(group.prompt);
  json.at("samples").get_to(group.samples);
  if (!json.contains("pictures")) return;
  json.at("example").get_to(group.example);
  for (const nlohmann::json& digest : json.at("pictures"))
    digest.get_to(group.pictures.emplace_back().digest);
}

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
    if (group.pictures.empty()) continue;
    const bool exists = group.example >= 0 && group.example < prompts.size();
    Example example = exists ? prompts[group.example] : Example();
    if (example.ids != group.prompt || !std::ranges::equal(example.pictures, group.pictures, {},
                                                           &Picture::digest, &Picture::digest)) {
      round = {};  // The data has changed, so the step samples anew.
      return;
    }
    group.pictures = std::move(example.pictures);
  }
}

}  // namespace ftune
