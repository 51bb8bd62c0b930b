// Examples as the model sees them, for `ftune inspect`.
#pragma once

#include <cstdint>
#include <ostream>

#include "data/dataset.hpp"
#include "support/files.hpp"

namespace ftune {

struct InspectOptions {
  std::int64_t count = 3;
  bool colour = false;
};

// The first examples, with their targets between ⟦ and ⟧. They are decoded if `model_folder` has a
// tokenizer, and shown as ids if not.
void print_examples(std::ostream& out, const Dataset& dataset, const Path& model_folder,
                    const InspectOptions& options = {});

// Every example, one a line: `source`, `input_ids`, and `labels`, which are not shifted and hold
// -100 where there is no target. A reply that was judged has its verdict as `reply`.
void print_examples_as_json(std::ostream& out, const Dataset& dataset);

}  // namespace ftune
