#include "weights/safetensors.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>

#include "support/error.hpp"
#include "support/json.hpp"
#include "weights/safetensors_header.hpp"

namespace ftune {
namespace {

constexpr std::string_view kMend = "Download or copy it again";

using TypeName = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<TypeName, 9> kTypes{{{"F64", at::kDouble},
                                          {"F32", at::kFloat},
                                          {"BF16", at::kBFloat16},
                                          {"F16", at::kHalf},
                                          {"F8_E4M3", at::kFloat8_e4m3fn},
                                          {"I64", at::kLong},
                                          {"I16", at::kShort},
                                          {"I8", at::kChar},
                                          {"U8", at::kByte}}};

constexpr std::string_view kPartMark = ".part-";

bool is_stored(const Path& file) { return exists(file) || exists(part_of(file, 0)); }

}  // namespace

Path part_of(const Path& file, std::int64_t rank) {
  return Path(file).replace_extension(fmt::format("{}{:05}.safetensors", kPartMark, rank));
}

Path whole_of(const Path& part) {
  if (!part.stem().extension().string().starts_with(kPartMark)) return part;
  return Path(part).replace_extension().replace_extension(part.extension());
}

TensorFiles::TensorFiles(const Path& file) : listing_(file) { add(file); }

TensorFiles TensorFiles::of_model(const Path& folder) {
  if (is_stored(folder / kModelFile)) return TensorFiles(folder / kModelFile);
  TensorFiles files;
  files.listing_ = folder / kModelIndexFile;
  if (!exists(files.listing_)) {
    throw InputError(
        "{}: there is neither {} nor {}. ftune reads weights as safetensors only: "
        "fetch those, or have transformers' save_pretrained write them",
        folder.string(), kModelFile, kModelIndexFile);
  }
  const Json index = read_json(files.listing_);
  if (!index.contains("weight_map") ||
      !std::ranges::all_of(index["weight_map"],
                           [](const Json& name) { return name.is_string(); })) {
    throw InputError("{}: expected a weight_map from tensors to file names. {}",
                     files.listing_.string(), kMend);
  }
  std::set<std::string> shards;
  for (const Json& name : index["weight_map"]) shards.insert(name.get<std::string>());
  for (const std::string& shard : shards) {
    if (shard.find('/') != std::string::npos) {
      throw InputError("{}: it lists \"{}\"; expected the name of a file beside it",
                       files.listing_.string(), shard);
    }
    if (!is_stored(folder / shard)) {
      throw InputError("{}: it is missing, though {} lists it. {}", (folder / shard).string(),
                       kModelIndexFile, kMend);
    }
    files.add(folder / shard);
  }
  return files;
}

void TensorFiles::add(const Path& file) {
  std::vector<Path> parts;
  while (!exists(file) && exists(part_of(file, std::ssize(parts))))
    parts.push_back(part_of(file, std::ssize(parts)));
  if (parts.empty()) parts.push_back(file);
  for (const Path& part : parts) {
    files_.push_back({part, MappedFile(part)});
    for (auto& [name, type, shape, bytes] :
         list_stored_tensors(files_.back().mapping.bytes(), part.string())) {
      if (part == parts.front()) entries_[name].clear();
      entries_[name].push_back({files_.size() - 1, std::move(type), std::move(shape), bytes});
    }
  }
}

std::vector<std::string> TensorFiles::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

void TensorFiles::rename(const std::string& start, const std::string& new_start) {
  for (const std::string& name : names()) {
    if (!name.starts_with(start)) continue;
    auto entry = entries_.extract(name);
    entry.key() = new_start + name.substr(start.size());
    entries_.insert(std::move(entry));
  }
}

void TensorFiles::split(const std::string& name, const std::vector<Matrix>& matrices) {
  const Entry whole = entries_.at(name).front();
  const std::int64_t element_size = meta_tensor(name).element_size();
  entries_.erase(name);
  std::size_t first = 0;
  for (const auto& [own_name, rows, columns, transposed] : matrices) {
    const std::string_view bytes = whole.bytes.substr(first, rows * columns * element_size);
    if (std::ssize(bytes) != rows * columns * element_size)
      throw InputError("{}: it has only a part of {}. {}", files_[whole.file].path.string(), name,
                       kMend);
    entries_[own_name] = {{whole.file, whole.type, {rows, columns}, bytes, transposed}};
    first += bytes.size();
  }
}

const Path& TensorFiles::file_of(const std::string& name) const {
  return contains(name) ? files_[entries_.at(name).front().file].path : listing_;
}

std::vector<Tensor> TensorFiles::pieces(const std::string& name) const {
  const std::string file = file_of(name).string();
  if (!contains(name)) {
    throw InputError(
        "{}: there is no tensor {}. Check that the weights and the config beside them "
        "belong together",
        file, name);
  }
  const Entry& first = entries_.at(name).front();
  const auto* type = std::ranges::find(kTypes, first.type, &TypeName::first);
  if (type == kTypes.end()) {
    throw InputError(
        "{}: {} is stored as {}; expected BF16, F16, F32 or F8_E4M3. Use an unquantized model",
        file, name, first.type);
  }
  std::vector<Tensor> all;
  for (const Entry& entry : entries_.at(name)) {
    const bool follows =
        entry.type == first.type && !entry.shape.empty() && !first.shape.empty() &&
        at::IntArrayRef(entry.shape).slice(1) == at::IntArrayRef(first.shape).slice(1);
    if (&entry != &first && !follows) {
      throw InputError("{}: its rows of {} don't fit those in {}. {}",
                       files_[entry.file].path.string(), name, file, kMend);
    }
    const Tensor piece =
        at::from_blob(const_cast<char*>(entry.bytes.data()), entry.shape, type->second);
    all.push_back(entry.transposed ? piece.view({entry.shape[1], entry.shape[0]}).t() : piece);
  }
  return all;
}

Tensor TensorFiles::view(const std::string& name) const {
  const std::vector<Tensor> all = pieces(name);
  return all.size() == 1 ? all.front() : at::cat(all);
}

Tensor TensorFiles::view(const std::string& name, Tile rows) const {
  std::vector<Tensor> wanted;
  for (const Tensor& piece : pieces(name)) {
    const Tensor some = piece.slice(0, std::max<std::int64_t>(rows.first, 0),
                                    std::max<std::int64_t>(rows.first + rows.rows, 0));
    if (some.size(0) == rows.rows) return some;
    wanted.push_back(some);
    rows.first -= piece.size(0);
  }
  return at::cat(wanted);
}

Tensor TensorFiles::meta_tensor(const std::string& name) const {
  const std::vector<Tensor> all = pieces(name);
  std::vector<std::int64_t> shape = all.front().sizes().vec();
  for (std::size_t i = 1; i < all.size(); ++i) shape.front() += all[i].size(0);
  return all.front().new_empty(shape, at::device(at::kMeta));
}

void TensorFiles::release(const std::string& name) const {
  for (const Entry& entry : entries_.at(name)) files_[entry.file].mapping.release(entry.bytes);
}

std::string_view safetensors_type(at::ScalarType type) {
  const auto* known = std::ranges::find(kTypes, type, &TypeName::second);
  if (known == kTypes.end()) throw Error("can't write a tensor of {}", c10::toString(type));
  return known->first;
}

void for_each_slice(const Tensor& tensor, const std::function<void(Tile)>& visit) {
  constexpr std::int64_t kSliceBytes = 16 << 20;
  if (tensor.numel() == 0) return;
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  const std::int64_t row_bytes = tensor.numel() / rows * tensor.element_size();
  for_each_tile(rows, std::max<std::int64_t>(1, kSliceBytes / row_bytes), visit);
}

}  // namespace ftune
