#include <ctime>
#include <iostream>

#include "model/targets.hpp"
#include "stages/commands.hpp"
#include "stages/export_folder.hpp"
#include "stages/model_source.hpp"
#include "stages/run_folder.hpp"
#include "stages/supervised.hpp"
#include "stages/training_loop.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {

// Whatever is quick to check comes first, and nothing is written until all input has been read.
void sft(const Recipe& recipe, EarlierRun earlier) {
  const Stopwatch stopwatch;
  const RunFolder folder(recipe.output_dir);
  folder.check(recipe, earlier);
  const at::TensorOptions options = open_device(recipe.device, recipe.model.precision);
  const ModelSource source = find_model(recipe.model, recipe.lora);
  const Model outline = outline_model(source, options, Purpose::training);
  const Datasets data = load_datasets(recipe, source.text(std::time(nullptr)));
  const Plan plan = plan_for(outline, options.device(), recipe, data);
  const StepSchedule schedule(recipe, data.train.size());
  const Model model = load_model(source, options, Purpose::training, recipe.seed);

  log::info("Training {}", describe_tuning(model));
  log::info("{} steps of {} examples on {}, up to {} tokens at a time",
            human_count(schedule.total_steps()), recipe.step_scheduler.global_batch_size,
            describe(options), human_count(plan.most_tokens));
  folder.start(recipe);
  train(model, Supervised(data, schedule, plan, recipe.seed), schedule, recipe, folder);
  write_export(folder.final(), model, source, data.chat_template);
  log::info("Done in {}", human_duration(stopwatch.seconds()));
  std::cout << printable(folder.final().string()) << '\n';
}

}  // namespace ftune
