// policy_probe MODEL CASES OUTPUT: GRPO's loss and gradients in fp32, on the fixed completions of
// each case in the JSON file CASES. OUTPUT gets them as tensors named "CASE/loss", "CASE/WEIGHT".
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "objectives/grpo/policy_loss.hpp"
#include "setup/model_source.hpp"
#include "support/json.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

GrpoRecipe recipe_of(const Json& given) {
  const std::map<std::string, LossType> types{
      {"dapo", LossType::dapo}, {"grpo", LossType::grpo},   {"dr_grpo", LossType::dr_grpo},
      {"bnpo", LossType::bnpo}, {"cispo", LossType::cispo}, {"sapo", LossType::sapo}};
  const bool by_sequence = given.at("importance_sampling_level") == "sequence";
  return {
      .max_completion_length = given.at("max_completion_length"),
      .temperature = given.at("temperature"),
      .loss_type = types.at(given.at("loss_type")),
      .epsilon = given.at("epsilon"),
      .epsilon_high = given.at("epsilon_high"),
      .importance_sampling_level = by_sequence ? ImportanceLevel::sequence : ImportanceLevel::token,
      .importance_sampling_correction = given.at("importance_sampling_correction"),
      .mask_truncated_completions = given.at("mask_truncated_completions"),
      .beta = given.at("beta")};
}

Round round_of(const Json& groups) {
  Round round;
  for (const Json& given : groups) {
    Group& group = round.groups.emplace_back("", given.at("prompt"));
    for (const Json& sample : given.at("samples")) {
      group.samples.push_back({sample.at("ids"), sample.at("finished"), sample.at("advantage"),
                               sample.at("sampled"), sample.at("old"), sample.at("reference"),
                               sample.at("is_target")});
    }
  }
  return round;
}

void run(const Path& folder, const Json& cases, const Path& output) {
  const ModelSource source = find_model({.name = folder});
  const Model model = load_model(source, open_device("cpu", Precision::fp32), Purpose::training, 0);
  const Model meta_model = make_meta_model(source, at::kFloat, Purpose::training);
  OutputFile results{.name = output.filename()};
  for (const auto& [name, given] : cases.items()) {
    const std::int64_t tokens = given.at("most_tokens");
    const Chunking chunking{tokens, given.at("most_examples"), 16, 7, 4 * tokens};
    const Engine engine(model, meta_model, {chunking, {.selective = 1, .recomputed = 1}});
    const GrpoRecipe recipe = recipe_of(given.at("settings"));
    Round round = round_of(given.at("groups"));
    const Tensor loss_scale = model.embedding.value.new_ones({});
    const StepLoss loss = PolicyLoss(recipe, engine, round).accumulate(loss_scale);
    results.tensors.push_back({name + "/loss", loss.loss.to(at::kFloat).view(1)});
    for (const Parameter& parameter : model.parameters) {
      if (parameter.tuned)
        results.tensors.push_back({name + "/" + parameter.name, parameter.gradient.clone()});
    }
    engine.zero_gradients();
  }
  write_output(output.parent_path(), results);
}

}  // namespace
}  // namespace ftune

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  ftune::run(words.at(1), ftune::read_json(words.at(2)), words.at(3));
} catch (const std::exception& failure) {
  std::cerr << ftune::explain(failure) << '\n';
  return 1;
}
