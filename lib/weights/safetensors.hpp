// The safetensors format. Files are mapped and streamed, so no copy of a model is ever held.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// The tensors of one file, or of all of a model's shards. Whatever is missing, cut short or
// malformed is an InputError.
class TensorFiles {
 public:
  explicit TensorFiles(const Path& file);
  // model.safetensors, or the shards that model.safetensors.index.json lists.
  static TensorFiles of_model(const Path& folder);

  bool contains(const std::string& name) const { return entries_.contains(name); }
  std::vector<std::string> names() const;
  // The file that holds `name`; if none does, the one that should have listed it.
  const Path& file_of(const std::string& name) const;

  // On the CPU, over the mapped bytes: read-only, and valid as long as this object.
  Tensor view(const std::string& name) const;
  // Gives the memory behind a view back, once it has been copied.
  void release(const std::string& name) const;

 private:
  struct File {
    Path path;
    MappedFile mapping;
  };
  struct Entry {
    std::size_t file;
    std::string type;
    std::vector<std::int64_t> shape;
    std::string_view bytes;
  };

  TensorFiles() = default;
  void add(const Path& file);

  Path listing_;
  std::vector<File> files_;
  std::map<std::string, Entry> entries_;
};

// Hands a file's bytes to `sink` in order, a few MiB at a time. Tensors may be on any device.
void stream_safetensors(std::span<const NamedTensor> tensors,
                        const std::function<void(std::string_view)>& sink);

void write_safetensors(const Path& file, std::span<const NamedTensor> tensors);

// What `TensorFiles::of_model` reads: one file, or shards and their index.
void write_model_weights(const Path& folder, std::span<const NamedTensor> tensors,
                         std::int64_t shard_bytes = 5'000'000'000);

}  // namespace ftune
