// A few logits by which two copies of a model are compared.
#pragma once

#include <cstdint>
#include <optional>

#include "model/model.hpp"
#include "support/example.hpp"
#include "weights/folder.hpp"

namespace ftune {

struct ModelSource;
struct Setup;

struct Probe {
  Example example;  // The logits are those that predict its targets.
  Tensor logits;    // fp32 [targets, vocabulary]
};

// The start of a made-up reply, where training moves a model most, in the run's chat template if it
// has one, and after a test card if the run has pictures. Checkpoints are shared, so nothing in it
// comes from the run's rows, but at most the size of a picture.
Example probe_example(const Setup& setup);

// `source`, with its vision tower if the example needs that. Pictures are sized as for `trained`.
ModelSource ready_for(const Example& example, ModelSource source, const ModelSource& trained);
Example without_pictures(Example example);

OutputFile probe_file(const Probe& probe);
Probe read_probe(const Path& checkpoint);

// On the CPU. With a picture the example may be longer than a plan's `tile`, which then decides the
// rounding.
Tensor probe_logits(const Model& model, const Example& example,
                    std::optional<std::int64_t> tile = {});

// The largest KL(reference ‖ other) over the rows of two sets of logits. Not finite if either
// isn't.
double largest_kl(const Tensor& reference, const Tensor& other);

}  // namespace ftune
