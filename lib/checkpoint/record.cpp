#include "checkpoint/record.hpp"

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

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
                  {"val_loss", record.val_loss ? Json(*record.val_loss) : Json()},
                  {"kl", record.kl ? Json(*record.kl) : Json()},
                  {"owes_validation", record.owes_validation},
                  {"started", record.started},
                  {"cuts",
                   {{"most_tokens", record.cuts.most_tokens},
                    {"most_examples", record.cuts.most_examples},
                    {"tile", record.cuts.tile},
                    {"loss_chunk", record.cuts.loss_chunk},
                    {"most_keys", record.cuts.most_keys},
                    {"rollout_bytes", record.cuts.rollout_bytes}}},
                  {"layers", record.layers},
                  {"inputs", to_object(record.inputs)},
                  {"environment", to_object(record.environment)}};
  return json.dump(2) + '\n';
}

RunRecord read_record(const Path& checkpoint) {
  const Json json = read_json(checkpoint / kRecordFile);
  try {
    const Json& cuts = json.at("cuts");
    const auto number = [&](const char* key) -> std::optional<double> {
      if (!json.contains(key) || json[key].is_null()) return std::nullopt;
      return json[key].get<double>();
    };
    return {.step = json.at("step"),
            .total_steps = json.at("total_steps"),
            .first_ranks = json.value("first_ranks", std::int64_t{1}),
            .consecutive_skips = json.at("consecutive_skips"),
            .val_loss = number("val_loss"),
            .kl = number("kl"),
            .owes_validation = json.value("owes_validation", false),
            .started = json.at("started"),
            .cuts = {cuts.at("most_tokens"), cuts.at("most_examples"), cuts.at("tile"),
                     cuts.at("loss_chunk"), cuts.value("most_keys", std::int64_t{0}),
                     cuts.value("rollout_bytes", std::int64_t{0})},
            .layers = json.value("layers", std::vector<std::int64_t>()),
            .inputs = to_facts(json.at("inputs")),
            .environment = to_facts(json.at("environment"))};
  } catch (const Json::exception& error) {
    throw InputError("{}: {}", (checkpoint / kRecordFile).string(), describe(error));
  }
}

}  // namespace ftune
