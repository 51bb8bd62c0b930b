#include "weights/folder.hpp"

#include <algorithm>
#include <string_view>

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "weights/safetensors.hpp"

namespace ftune {
namespace {

Tensor bytes_of(std::string_view text) {
  return at::from_blob(const_cast<char*>(text.data()), {std::ssize(text)}, at::kByte);
}

std::string safetensors_header(const std::vector<OutputTensor>& tensors) {
  nlohmann::json header{{"__metadata__", {{"format", "pt"}}}};
  std::size_t offset = 0;
  for (const OutputTensor& output : tensors) {
    const Tensor& tensor = output.tensor;
    header[output.name] = {{"dtype", safetensors_type(tensor.scalar_type())},
                           {"shape", tensor.sizes().vec()},
                           {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace

OutputFolder model_weight_files(const std::vector<OutputTensor>& tensors,
                                std::int64_t shard_bytes) {
  OutputFolder files;
  std::int64_t room = 0;
  std::int64_t total = 0;
  for (const OutputTensor& output : tensors) {
    const auto bytes = c10::multiply_integers(whole_shape(output.tensor, output.shard)) *
                       output.tensor.element_size();
    if (files.empty() || bytes > room) {
      files.push_back({.name = std::string(kModelFile)});
      room = shard_bytes;
    }
    files.back().tensors.push_back(output);
    room -= bytes;
    total += bytes;
  }
  if (files.size() == 1) return files;

  nlohmann::json index{{"metadata", {{"total_size", total}}}};
  for (std::size_t i = 0; i < files.size(); ++i) {
    files[i].name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
    for (const OutputTensor& output : files[i].tensors)
      index["weight_map"][output.name] = files[i].name;
  }
  files.push_back({std::string(kModelIndexFile), index.dump(2) + '\n'});
  return files;
}

void stream_file(const OutputFile& file, const std::function<void(const Tensor&)>& sink) {
  if (file.tensors.empty()) {
    sink(bytes_of(file.text));
    return;
  }
  // Wider types first, so that every tensor is aligned.
  std::vector<OutputTensor> ordered = file.tensors;
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const OutputTensor& output) { return output.tensor.element_size(); });
  sink(bytes_of(safetensors_header(ordered)));
  const auto stream = [&](const Tensor& whole) {
    for_each_slice(whole, [&](Tile tile) {
      sink((whole.dim() == 0 ? whole : tile.of(whole)).contiguous().view(-1).view(at::kByte));
    });
  };
  for (const OutputTensor& output : ordered) {
    if (output.pieces.empty()) stream(output.value());
    for (const OutputTensor& piece : output.pieces)
      stream(output.transposes_pieces ? piece.value().t() : piece.value());
  }
}

void write_output(const Path& folder, const OutputFile& file) {
  AtomicFile output(folder / file.name);
  stream_file(file, [&](const Tensor& bytes) {
    const Tensor host = bytes.cpu();
    output.write({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
  });
  output.commit();
}

void write_folder(const Path& folder, const OutputFolder& files) {
  AtomicFolder output(folder);
  for (const OutputFile& file : files) write_output(output.draft(), file);
  output.commit();
}

}  // namespace ftune
