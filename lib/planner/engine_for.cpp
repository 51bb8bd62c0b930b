#include "planner/engine_for.hpp"

#include <utility>

#include "model/vision/tower.hpp"
#include "planner/picture_memory.hpp"

namespace ftune {

passes::Teacher make_meta_teacher(const Setup& setup, const ModelSource& source,
                                  const Parallelism& parallelism) {
  const TeacherNeeds& needs = setup.objective.teacher.value();
  const at::ScalarType type = setup.meta_model.embedding.value.scalar_type();
  return {make_meta_model(source, type, Purpose::inference, parallelism), needs.beta,
          needs.temperature};
}

Engine engine_for(const Setup& setup, const Model& model, const MemoryPlan& memory) {
  if (model.tower) model.tower->keep_tokens(kept_token_bytes(setup));
  if (!setup.teacher) return {model, setup.meta_model, memory.plan};
  passes::Teacher meta_teacher = make_meta_teacher(setup, *setup.teacher);
  // Random weights are to differ from the student's.
  const std::int64_t seed = setup.recipe.seed ^ 1;
  passes::Teacher teacher{
      load_model(*setup.teacher, model.embedding.value.options(), Purpose::inference, seed,
                 memory.teacher_parallelism(model.world())),
      meta_teacher.beta, meta_teacher.temperature};
  meta_teacher.model = meta_teacher.model.split_like(teacher.model.partitions())
                           .placed_like(teacher.model.parallelism.placement);
  return {model, setup.meta_model, memory.plan, std::move(teacher), meta_teacher};
}

}  // namespace ftune
