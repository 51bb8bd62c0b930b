#include "run/publish.hpp"

#include "checkpoint/manifest.hpp"
#include "parallel/output.hpp"
#include "recipe/load.hpp"
#include "report/model_card.hpp"
#include "run/export_folder.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

void replace_by_draft(const Path& result, std::int64_t step, const Path& metrics, RunFolder& folder,
                      const Reporter& reporter) {
  const Path draft = Inventory::draft_of(result);
  if (const auto card = reporter.card(draft, metrics)) write_file(draft / kModelCardFile, *card);
  folder.inventory().replace(result, step);
}

}  // namespace

void publish_final(const Trainer& trainer, std::int64_t step, RunFolder& folder,
                   const Reporter* reporter) {
  const World& world = trainer.engine().world();
  write_whole(trainer.export_files(), world, [&](const OutputFolder& files) {
    write_folder(Inventory::draft_of(folder.final()), files);
    replace_by_draft(folder.final(), step, folder.metrics(), folder, *reporter);
  });
}

void publish_best(Saver& saver, std::int64_t step, RunFolder& folder, const Reporter* reporter) {
  saver.add_export(Inventory::draft_of(folder.best()), [step, &folder, reporter] {
    // The run's own metrics have gone on since.
    const Path metrics = folder.store().path_of(step) / kMetricsFile;
    replace_by_draft(folder.best(), step, metrics, folder, *reporter);
  });
}

bool restore_best(const BestStep& best, const Path& checkpoint, RunFolder& folder,
                  const Reporter& reporter) {
  const Inventory& inventory = folder.inventory();
  if (inventory.step_of(folder.best()) == best.step && inventory.is_whole(folder.best()))
    return true;
  const Path source = read_record(checkpoint).step == best.step
                          ? checkpoint
                          : CheckpointStore(checkpoint.parent_path()).path_of(best.step);
  if (find_damage(source) || read_record(source).started != read_record(checkpoint).started) {
    log::warn("step {} had the best {}, but its checkpoint is gone. {} will be the best from here",
              best.step, best.metric, folder.best().string());
    return false;
  }
  write_export(source, read_recorded_recipe(source / kRecipeFile).model.precision,
               Inventory::draft_of(folder.best()));
  replace_by_draft(folder.best(), best.step, source / kMetricsFile, folder, reporter);
  return true;
}

void name_best(const BestStep& best, const RunFolder& folder) {
  // A finished run of format 1 has only the checkpoint.
  const Path where = folder.inventory().step_of(folder.best()) == best.step
                         ? folder.best()
                         : folder.store().path_of(best.step);
  log::info("The best validated step is {}, with a {} of {:.4g}: {}", best.step, best.metric,
            best.value, where.string());
}

}  // namespace ftune
