#include "recipe/reward_list.hpp"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include <fmt/ranges.h>

#include "recipe/map_fields.hpp"
#include "recipe/scalars.hpp"
#include "recipe/scores.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {
namespace {

constexpr Range any_sign{"of either sign", [](double /*x*/) { return true; }};

using Field = MapField<RewardRecipe>;

Field type_field() {
  return Field("type", &RewardRecipe::type,
               choice<RewardType>({"exact_match", "number_match", "regex", "json", "length",
                                   "python", "command", "math_match"}),
               Need::required);
}

std::vector<Field> fields_of(RewardType type) {
  using Reward = RewardRecipe;
  std::vector fields{type_field(), Field("name", &Reward::name, text()),
                     Field("weight", &Reward::weight, real(any_sign))};
  switch (type) {
    case RewardType::exact_match:
      fields.emplace_back("column", &Reward::column, text());
      fields.emplace_back("ignore_case", &Reward::ignore_case, boolean());
      break;
    case RewardType::number_match:
      fields.emplace_back("column", &Reward::column, text());
      fields.emplace_back("tolerance", &Reward::tolerance, real(non_negative));
      break;
    case RewardType::regex:
      fields.emplace_back("pattern", &Reward::pattern, text(), Need::required);
      break;
    case RewardType::json: break;
    case RewardType::length: fields.emplace_back("target", &Reward::target, whole(0)); break;
    case RewardType::python:
      fields.emplace_back("file", &Reward::file, input_file(), Need::required);
      fields.emplace_back("function", &Reward::function, text(), Need::required);
      fields.emplace_back("python", &Reward::python, nullable(program()));
      break;
    case RewardType::command:
      fields.emplace_back("run", &Reward::run, command_words(), Need::required);
      break;
    case RewardType::math_match:
      fields.emplace_back("column", &Reward::column, text());
      fields.emplace_back("python", &Reward::python, nullable(program()));
      break;
  }
  if (type == RewardType::python || type == RewardType::command || type == RewardType::math_match) {
    std::ranges::copy(process_fields<Reward>(), std::back_inserter(fields));
    fields.emplace_back("retries", &Reward::retries, whole(0, 100));
  }
  return fields;
}

RewardRecipe read_reward(const Value& entries, const Context& context) {
  if (!entries.is_map()) {
    throw InputError("{}: {} is {}; expected a map, such as {{type: number_match, column: answer}}",
                     entries.place, context.key, shown(entries));
  }
  RewardRecipe reward;
  type_field().read_from(entries, context, reward);
  read_fields(fields_of(reward.type), entries, context, "the type " + type_field().write(reward),
              reward);
  return reward;
}

void give_names(std::vector<RewardRecipe>& rewards, const Value& list) {
  std::set<std::string> taken = names_of_metrics();
  for (std::size_t i = 0; i < rewards.size(); ++i) {
    if (rewards[i].name.empty() || taken.insert(rewards[i].name).second) continue;
    throw InputError("{}: the name {} is already that of a reward or a metric; choose another",
                     list.children[i].place, quote(rewards[i].name));
  }
  for (RewardRecipe& reward : rewards) {
    if (!reward.name.empty()) continue;
    const std::string usual =
        reward.type == RewardType::python ? reward.function : type_field().write(reward);
    reward.name = usual;
    for (int number = 2; !taken.insert(reward.name).second; ++number) {
      reward.name = fmt::format("{}_{}", usual, number);
    }
  }
}

std::optional<std::vector<RewardRecipe>> read_rewards(const Value& list, const Context& context) {
  if (!list.is_list()) return std::nullopt;
  std::vector<RewardRecipe> rewards;
  for (const Value& entries : list.children) {
    Context item = context;
    item.key += fmt::format("[{}]", rewards.size());
    rewards.push_back(read_reward(entries, item));
  }
  give_names(rewards, list);
  return rewards;
}

std::string write_rewards(const std::vector<RewardRecipe>& rewards) {
  std::vector<std::string> maps;
  maps.reserve(rewards.size());
  for (const RewardRecipe& reward : rewards)
    maps.push_back(write_fields(fields_of(reward.type), reward));
  return fmt::format("[{}]", fmt::join(maps, ", "));
}

std::string json_schema_of_rewards() {
  std::vector<std::string> kinds;
  for (int number = 0; number <= static_cast<int>(RewardType::math_match); ++number) {
    const RewardRecipe reward{.type = static_cast<RewardType>(number)};
    std::vector<Field> fields = fields_of(reward.type);
    fields.front().json_schema =
        fmt::format(R"({{"const": {}}})", quote(type_field().write(reward)));
    kinds.push_back(json_schema_of(fields));
  }
  return fmt::format(R"({{"type": "array", "items": {{"anyOf": [{}]}}}})", fmt::join(kinds, ", "));
}

}  // namespace

std::set<std::string> names_of_metrics() {
  return {"step",
          "loss",
          "mtp_loss",
          "grad_norm",
          "lr",
          "tokens",
          "target_tokens",
          "tokens_per_s",
          "peak_memory_bytes",
          "skipped",
          "val_loss",
          "val_reward",
          "reward",
          "clipped_share",
          "kl",
          "completion_length",
          "truncated_share",
          "flat_group_share",
          "logprob_gap"};
}

Type<std::vector<RewardRecipe>> reward_list() {
  return {"a list of rewards, such as [{type: number_match, column: answer}]", read_rewards,
          write_rewards, Shape::list, json_schema_of_rewards()};
}

Type<std::vector<RewardRecipe>> metric_list() {
  using Metrics = std::vector<RewardRecipe>;
  const auto read = [](const Value& list, const Context& context) -> std::optional<Metrics> {
    if (list.is_null()) return Metrics();
    std::optional<Metrics> metrics = read_rewards(list, context);
    for (std::size_t i = 0; metrics && i < metrics->size(); ++i) {
      if (list.children[i].find("column") == nullptr) (*metrics)[i].column = kOwnReplyColumn;
    }
    return metrics;
  };
  return {"a list of rewards, such as [{type: exact_match}]", read, write_rewards, Shape::list,
          or_word(json_schema_of_rewards(), "null")};
}

}  // namespace ftune::recipe
