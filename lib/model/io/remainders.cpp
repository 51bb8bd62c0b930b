#include "model/io/remainders.hpp"

#include <vector>

#include "support/error.hpp"

namespace ftune {
namespace {

std::string key_of(const std::string& name) {
  return std::string(StoredRemainders::kPrefix) + name;
}

}  // namespace

StoredRemainders::StoredRemainders(const TensorFiles& weights) : weights_(&weights) {
  const Path file = weights.folder() / kFile;
  if (exists(file) || exists(part_of(file, 0))) state_.emplace(file);
}

bool StoredRemainders::has(const std::string& name) const {
  return state_ && state_->contains(key_of(name)) &&
         weights_->meta_tensor(name).scalar_type() == at::kBFloat16;
}

Tensor StoredRemainders::view(const std::string& name, Tile rows) const {
  if (!has(name)) return {};
  const TensorFiles& state = state_.value();
  const std::string key = key_of(name);
  const Tensor weight = weights_->meta_tensor(name);
  const Tensor stored = state.meta_tensor(key);
  if (stored.scalar_type() != at::kShort || stored.numel() != weight.numel() ||
      stored.size(0) != weight.size(0)) {
    throw InputError("{}: {} doesn't fit its weight. Copy the checkpoint again",
                     state.file_of(key).string(), key);
  }
  std::vector<std::int64_t> shape = weight.sizes().vec();
  shape.front() = rows.rows;
  return state.view(key, rows).reshape(shape);
}

void StoredRemainders::release(const std::string& name) const {
  if (has(name)) state_.value().release(key_of(name));
}

}  // namespace ftune
