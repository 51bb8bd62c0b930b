#include "objectives/sft/sft.hpp"

#include "objectives/token_loss.hpp"

namespace ftune {

Examples Sft::examples_of(std::int64_t step) const {
  Examples examples(data_->train, schedule_->examples_of(step), dropout_key_.with(step));
  examples.add_noise(noise_alpha_);
  return examples;
}

void Sft::look_ahead(const Engine& engine, std::int64_t step) const {
  examples_of(step).prefetch(engine, Needed::next_step);
}

StepLoss Sft::accumulate(const Engine& engine, const Step& step) {
  return accumulate_token_loss(examples_of(step.number), engine, step);
}

std::vector<Fault> Sft::find_faults(const Engine& engine, const Step& step) {
  return find_token_faults(examples_of(step.number), engine, step);
}

std::vector<std::string> Sft::sources(std::int64_t step) const {
  return sources_of(data_->train, schedule_->examples_of(step));
}

bool Sft::holds_up(const Engine& engine, const Step& earlier) {
  return find_faults(engine, earlier).empty();
}

double Sft::validate(const Engine& engine, const Step& /*step*/) {
  const Dataset& dataset = data_->validation.value();
  double total = 0;
  for (const Examples::Numbers& run : runs_of(dataset))
    total += summed_token_loss({dataset, run}, engine);
  return total / static_cast<double>(dataset.target_count());
}

}  // namespace ftune
