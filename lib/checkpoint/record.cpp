#include "checkpoint/record.hpp"

#include "checkpoint/format_1.hpp"
#include "checkpoint/manifest.hpp"
#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DataPosition, step, epoch, seen, round_size, round_steps)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BestStep, step, metric, value)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Chunking, most_tokens, most_examples, tile, loss_chunk,
                                   most_keys, rollout_bytes)

namespace {

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

template <typename Value>
std::optional<Value> unless_null(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(json.get<Value>());
}

Json to_object(const Facts& facts) {
  Json object = Json::object();
  for (const auto& [name, value] : facts) object[name] = value;
  return object;
}

Facts to_facts(const Json& object) {
  Facts facts;
  for (const auto& [name, value] : object.items()) facts.emplace_back(name, value);
  return facts;
}

}  // namespace

std::string record_text(const RunRecord& record) {
  const Json json{{"step", record.step},
                  {"total_steps", record.total_steps},
                  {"first_ranks", record.first_ranks},
                  {"consecutive_skips", record.consecutive_skips},
                  {"position", or_null(record.position)},
                  {"best", or_null(record.best)},
                  {"only_as_best", record.only_as_best},

                  {"owes_validation", record.owes_validation},
                  {"format_1_dropout", record.format_1_dropout},
                  {"started", record.started},
                  {"cuts", record.chunking},
                  {"layers", record.layers},
                  {"inputs", to_object(record.inputs)},
                  {"environment", to_object(record.environment)}};
  return json.dump(2) + '\n';
}

RunRecord read_record(const Path& checkpoint) {
  try {
    const Json json = read_manifest(checkpoint).value_or(Manifest()).version == 1
                          ? record_from_format_1(checkpoint)
                          : read_json(checkpoint / kRecordFile);
    return {.step = json.at("step"),
            .total_steps = json.at("total_steps"),
            .first_ranks = json.at("first_ranks"),
            .consecutive_skips = json.at("consecutive_skips"),
            .position = unless_null<DataPosition>(json.at("position")),
            .best = unless_null<BestStep>(json.at("best")),
            .only_as_best = json.at("only_as_best"),

            .owes_validation = json.at("owes_validation"),
            .format_1_dropout = json.value("format_1_dropout", false),
            .started = json.at("started"),
            .chunking = json.at("cuts"),
            .layers = json.at("layers"),
            .inputs = to_facts(json.at("inputs")),
            .environment = to_facts(json.at("environment"))};
  } catch (const Json::exception& error) {
    throw InputError("{}: {}", (checkpoint / kRecordFile).string(), describe(error));
  }
}

}  // namespace ftune
