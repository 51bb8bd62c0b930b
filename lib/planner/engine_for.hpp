// From a memory plan to the engine that follows it.
#pragma once

#include "engine/engine.hpp"
#include "planner/memory_plan.hpp"

namespace ftune {

// For an objective that has one. `source` is the setup's, or that with a change.
passes::Teacher make_meta_teacher(const Setup& setup, const ModelSource& source,
                                  const Parallelism& parallelism = {});

// Loads any teacher beside `model`, which must outlive the engine.
Engine engine_for(const Setup& setup, const Model& model, const MemoryPlan& memory);

}  // namespace ftune
