// A trained result's settings: as a run makes them, and as a later command finds them.
#pragma once

#include <ctime>
#include <optional>
#include <string>

#include "data/load.hpp"
#include "recipe/result_settings.hpp"
#include "run/trained.hpp"
#include "setup/model_source.hpp"

namespace ftune {

// Of what `recipe` trains from `source` on `data`.
ResultSettings settings_of(const ModelSource& source, const Recipe& recipe, const Datasets& data);

// Whether it trains any of a vision tower or its projector.
bool tunes_tower(const Model& model);

// Its record. For a result from before there were any, what its run's recipe and its base tell.
ResultSettings settings_of(const Trained& trained);

// What it takes to make a run's validation examples again, as far as a result of it tells.
struct RunsValidation {
  std::string held_out_rows;        // Empty if it held out no fraction, or if that isn't known.
  std::optional<std::time_t> date;  // That its chat template saw.

  SplitBy split_by() const;
};
RunsValidation validation_of(const Trained& trained);

// Sets what follows from the model itself, and adds its stop ids.
void describe_source(ResultSettings& settings, const ModelSource& source);

// As `find_trained_model`. If the result has no record, its run's recipe stands in for one.
ModelSource find_result(const Trained& trained, ModelRecipe told);

}  // namespace ftune
