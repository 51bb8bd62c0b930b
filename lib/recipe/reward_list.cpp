#include "recipe/reward_list.hpp"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {
namespace {

constexpr Range any_sign{"of either sign", [](double /*x*/) { return true; }};
constexpr std::int64_t most_workers = 256;

// One key of a reward.
struct Field {
  std::string name;
  std::string expected;
  std::string json_schema;
  bool is_required;
  std::function<bool(RewardRecipe&, const Value&, const Context&)> read;
  std::function<std::string(const RewardRecipe&)> write;
};

enum class Need { optional, required };

template <typename T, typename Owner>
Field field(const char* name, T Owner::* member, const Type<T>& type,
            Need need = Need::optional) {
  const auto read = [=](RewardRecipe& reward, const Value& value, const Context& context) {
    std::optional<T> item = type.read(value, context);
    if (!item) return false;
    reward.*member = *std::move(item);
    return true;
  };
  return {.name = name,
          .expected = type.expected,
          .json_schema = type.json_schema,
          .is_required = need == Need::required,
          .read = read,
          .write = [=](const RewardRecipe& reward) { return type.write(reward.*member); }};
}

Field type_field() {
  return field("type", &RewardRecipe::type,
               choice<RewardType>({"exact_match", "number_match", "regex", "json", "length",
                                   "python", "command", "math_match"}),
               Need::required);
}

std::vector<Field> fields_of(RewardType type) {
  using Reward = RewardRecipe;
  std::vector fields{type_field(), field("name", &Reward::name, text()),
                     field("weight", &Reward::weight, real(any_sign))};
  switch (type) {
    case RewardType::exact_match:
      fields.push_back(field("column", &Reward::column, text()));
      fields.push_back(field("ignore_case", &Reward::ignore_case, boolean()));
      break;
    case RewardType::number_match:
      fields.push_back(field("column", &Reward::column, text()));
      fields.push_back(field("tolerance", &Reward::tolerance, real(non_negative)));
      break;
    case RewardType::regex:
      fields.push_back(field("pattern", &Reward::pattern, text(), Need::required));
      break;
    case RewardType::json: break;
    case RewardType::length: fields.push_back(field("target", &Reward::target, whole(0))); break;
    case RewardType::python:
      fields.push_back(field("file", &Reward::file, input_file(), Need::required));
      fields.push_back(field("function", &Reward::function, text(), Need::required));
      fields.push_back(field("python", &Reward::python, nullable(program())));
      break;
    case RewardType::command:
      fields.push_back(field("run", &Reward::run, command_words(), Need::required));
      break;
    case RewardType::math_match:
      fields.push_back(field("column", &Reward::column, text()));
      fields.push_back(field("python", &Reward::python, nullable(program())));
      break;
  }
  if (type == RewardType::python || type == RewardType::command || type == RewardType::math_match) {
    fields.push_back(field("timeout_s", &Reward::timeout_s, real(positive)));
    fields.push_back(field("workers", &Reward::workers, whole(1, most_workers)));
  }
  return fields;
}

void read_field(const Field& field, const Value& entries, Context context, RewardRecipe& reward) {
  context.key += "." + field.name;
  const Value* value = entries.find(field.name);
  if (value == nullptr && field.is_required) {
    throw InputError("{}: {} is missing; give {}", entries.place, context.key, field.expected);
  }
  if (value != nullptr && !field.read(reward, *value, context)) {
    throw InputError("{}: {} is {}; expected {}", value->place, context.key, shown(*value),
                     field.expected);
  }
}

RewardRecipe read_reward(const Value& entries, const Context& context) {
  if (!entries.is_map()) {
    throw InputError("{}: {} is {}; expected a map, such as {{type: number_match, column: answer}}",
                     entries.place, context.key, shown(entries));
  }
  RewardRecipe reward;
  read_field(type_field(), entries, context, reward);
  const std::vector<Field> fields = fields_of(reward.type);
  std::vector<std::string> known(fields.size());
  std::ranges::transform(fields, known.begin(), &Field::name);
  for (const Value& entry : entries.children) {
    if (std::ranges::count(known, entry.key) > 0) continue;
    throw InputError("{}: {} has the key {}; the type {} takes {}.{}", entry.place, context.key,
                     quote(entry.key), type_field().write(reward), fmt::join(known, ", "),
                     did_you_mean(entry.key, known));
  }
  for (const Field& field : fields) read_field(field, entries, context, reward);
  return reward;
}

// A reward's mean is written under its name, on a line that has these too.
std::set<std::string> names_of_metrics() {
  return {"step",
          "loss",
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
  if (!list.is_list() || list.children.empty()) return std::nullopt;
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
  for (const RewardRecipe& reward : rewards) {
    std::vector<std::string> entries;
    for (const Field& field : fields_of(reward.type)) {
      entries.push_back(fmt::format("{}: {}", field.name, field.write(reward)));
    }
    maps.push_back(fmt::format("{{{}}}", fmt::join(entries, ", ")));
  }
  return fmt::format("[{}]", fmt::join(maps, ", "));
}

std::string json_schema_of_rewards() {
  std::vector<std::string> kinds;
  for (int number = 0; number <= static_cast<int>(RewardType::math_match); ++number) {
    const RewardRecipe reward{.type = static_cast<RewardType>(number)};
    std::vector<std::string> properties;
    std::vector<std::string> required;
    for (Field& field : fields_of(reward.type)) {
      if (field.name == "type")
        field.json_schema = fmt::format(R"({{"const": {}}})", quote(field.write(reward)));
      properties.push_back(quote(field.name) + ": " + field.json_schema);
      if (field.is_required) required.push_back(quote(field.name));
    }
    kinds.push_back(fmt::format(
        R"({{"type": "object", "properties": {{{}}}, "required": [{}], "additionalProperties": false}})",
        fmt::join(properties, ", "), fmt::join(required, ", ")));
  }
  return fmt::format(R"({{"type": "array", "minItems": 1, "items": {{"anyOf": [{}]}}}})",
                     fmt::join(kinds, ", "));
}

}  // namespace

Type<std::vector<RewardRecipe>> reward_list() {
  return {"a list of rewards, such as [{type: number_match, column: answer}]", read_rewards,
          write_rewards, Shape::list, json_schema_of_rewards()};
}

}  // namespace ftune::recipe
