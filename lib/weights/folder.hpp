// A folder that is about to be written. Its tensors are still where the model has them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/files.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

struct OutputTensor {
  std::string name;
  Tensor tensor;  // On any device. With `compute`, it gives only the shape and the type.
  std::function<Tensor()> compute;  // For tensors that shouldn't all exist at once.
  std::optional<Shard> shard;       // See parallel/output.hpp for how those are written.
  // If there are any, it is these one after another, and `tensor` gives only the shape and the
  // type.
  std::vector<OutputTensor> pieces;
  bool transposes_pieces = false;

  Tensor value() const { return compute ? compute() : tensor; }
};

struct OutputFile {
  std::string name;
  std::string text;
  std::vector<OutputTensor> tensors;  // If there are any, the file is these, as safetensors.
};

using OutputFolder = std::vector<OutputFile>;

// What `TensorFiles::of_model` reads: one file, or shards and their index.
OutputFolder model_weight_files(const std::vector<OutputTensor>& tensors,
                                std::int64_t shard_bytes = 5'000'000'000);

// Hands the file to `sink` in order, a few MiB at a time, as vectors of bytes on any device.
void stream_file(const OutputFile& file, const std::function<void(const Tensor&)>& sink);

// The file appears whole or not at all. So does the folder, replacing any that was there.
void write_output(const Path& folder, const OutputFile& file);
void write_folder(const Path& folder, const OutputFolder& files);

}  // namespace ftune
