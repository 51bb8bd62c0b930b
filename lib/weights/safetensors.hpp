// Reading the safetensors format. Files are mapped, so no copy of a model is ever held.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

inline constexpr std::string_view kModelFile = "model.safetensors";
inline constexpr std::string_view kModelIndexFile = "model.safetensors.index.json";

// What one rank writes in place of `file`, with its rows of each tensor.
Path part_of(const Path& file, std::int64_t rank);
// The file that `part` stands for; or `part` itself, if it is no part.
Path whole_of(const Path& part);

// The tensors of one file, or of all of a model's shards. A file's parts are read as the file.
// Whatever is missing, cut short or malformed is an InputError.
class TensorFiles {
 public:
  explicit TensorFiles(const Path& file);
  // model.safetensors, or the shards that model.safetensors.index.json lists.
  static TensorFiles of_model(const Path& folder);

  Path folder() const { return listing_.parent_path(); }
  bool contains(const std::string& name) const { return entries_.contains(name); }
  std::vector<std::string> names() const;
  // From here on, names that begin with `start` begin with `new_start` instead.
  void rename(const std::string& start, const std::string& new_start);
  struct Matrix {
    std::string name;
    std::int64_t rows;
    std::int64_t columns;
    bool transposed = false;  // Whether it is stored column by column.
  };
  // From here on, these matrices take the place of `name`, whose elements they share out in order.
  void split(const std::string& name, const std::vector<Matrix>& matrices);
  // The file that holds `name`; if none does, the one that should have listed it.
  const Path& file_of(const std::string& name) const;

  // On the CPU, over the mapped bytes: read-only, and valid as long as this object.
  // Rows from several parts are copied.
  Tensor view(const std::string& name) const;
  Tensor view(const std::string& name, Tile rows) const;
  // Its shape and type, on the meta device.
  Tensor meta_tensor(const std::string& name) const;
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
    bool transposed = false;
  };

  TensorFiles() = default;
  void add(const Path& file);
  std::vector<Tensor> pieces(const std::string& name) const;

  Path listing_;
  std::vector<File> files_;
  std::map<std::string, std::vector<Entry>> entries_;  // One for each part that has it.
};

// "BF16", "F32" and so on.
std::string_view safetensors_type(at::ScalarType type);

// Cuts a tensor into runs of rows of a few MiB each, for moving it with little memory to spare.
void for_each_slice(const Tensor& tensor, const std::function<void(Tile)>& visit);

}  // namespace ftune
