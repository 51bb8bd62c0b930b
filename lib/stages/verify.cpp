// `ftune verify`
#include <iostream>

#include "run/checks.hpp"
#include "run/ranks.hpp"
#include "run/trained.hpp"
#include "stages/commands.hpp"
#include "support/strings.hpp"

namespace ftune {

Ending verify(const Path& folder, Overrides overrides, bool trust_code, bool json) {
  Ending ending;
  Job::run([&](Job& job) {
    const Trained trained = find_trained(folder, job.world());
    const Path& checkpoint = trained.require_checkpoint();
    Recipe recipe = trained.recipe(overrides);
    job.world().on_leader([&] {
      if (!trust_code && !recipe.verify.value_or(VerifyRecipe()).no_check_resume)
        require_trusted_programs(recipe, overrides);
    });
    if (find_launch()) recipe.distributed.ranks = job.world().size();
    // If the last checkpoint is lost, the one before says nothing about final/.
    const Path& exported = trained.checkpoint_is_older ? checkpoint : trained.model;
    const at::TensorOptions options = start_ranks(job, recipe);
    const std::vector<Check> checks =
        all_checks({exported, checkpoint, recipe, options, job.world()});
    if (!job.world().leads()) return;
    std::cout << (json ? to_json(checks) : printable(to_table(checks)));
    ending.check_missed = any_missed(checks);
  });
  return ending;
}

}  // namespace ftune
