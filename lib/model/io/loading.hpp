// Giving a model its weights. A tensor that is missing, spare or of another shape is an InputError.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "model/io/stored_adapter.hpp"
#include "model/model.hpp"
#include "support/random.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

// The tensors in `folder`, under the names that the model has for them.
TensorFiles open_weights(const Path& folder, const ModelDescription& model);

// Every parameter but the adapters. `stored_tied` says that the files may lack the head, which is
// then the embedding. The tables that `adapter` brings take the place of the base's. With
// `resized`, the base's may have too few rows, and the rest are zero.
void load_base(const Model& model, const TensorFiles& files, bool stored_tied,
               const std::optional<StoredAdapter>& adapter = {}, bool resized = false);

// Four-bit weights for a model on `device`: those that `files` hold so, and with `quantize` all
// others too, in NF4.
Quantizer stored_quantizer(const TensorFiles& files, bool quantize, at::Device device);
// In NF4, the weights that `randomize_base` would draw.
Quantizer random_quantizer(RandomKey key, const at::TensorOptions& options);
// Only the experts, in MXFP4. On the meta device, nothing is drawn.
Quantizer random_mxfp4(RandomKey key, at::Device device);

// The same parameters as `load_base`, drawn at random.
void randomize_base(const Model& model, RandomKey key);

// Adapters as PEFT starts them, changing nothing yet: A uniform in ±1/√inputs, and B zero.
void start_adapters(const Model& model, RandomKey key);

// The tuned parameters, from a PEFT adapter's weights, which may also hold the tensors `frozen`.
void load_adapter(const Model& model, const TensorFiles& files, std::set<std::string> frozen);

// Whether the head and the embedding of a tied model are still one weight in these files.
bool keeps_tie(const ModelDescription& model, const TensorFiles& files);

}  // namespace ftune
