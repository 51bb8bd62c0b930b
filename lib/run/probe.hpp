// A few logits by which two copies of a model are compared.
#pragma once

#include "model/model.hpp"
#include "support/example.hpp"
#include "weights/folder.hpp"

namespace ftune {

struct Setup;

struct Probe {
  Example example;  // The logits are those that predict its targets.
  Tensor logits;    // fp32 [targets, vocabulary]
};

// The start of a made-up reply, where training moves a model most, in the run's chat template if it
// has one. Checkpoints are shared, so nothing in it comes from the run's rows.
Example probe_example(const Setup& setup);

OutputFile probe_file(const Probe& probe);
Probe read_probe(const Path& checkpoint);

// On the CPU.
Tensor probe_logits(const Model& model, const Example& example);

// The largest KL(reference ‖ other) over the rows of two sets of logits. Not finite if either
// isn't.
double largest_kl(const Tensor& reference, const Tensor& other);

}  // namespace ftune
