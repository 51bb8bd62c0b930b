#include "parallel/output.hpp"

#include <algorithm>

#include "weights/safetensors.hpp"

namespace ftune {
namespace {

bool is_shard(const OutputTensor& output) { return output.shard.has_value(); }

}  // namespace

OutputFolder own_files(const OutputFolder& files, const World& world) {
  OutputFolder own;
  for (OutputFile file : files) {
    if (std::ranges::any_of(file.tensors, is_shard)) {
      file.name = part_of(file.name, world.rank());
      if (!world.leads()) std::erase_if(file.tensors, std::not_fn(is_shard));
    } else if (!world.leads()) {
      continue;
    }
    own.push_back(std::move(file));
  }
  return own;
}

// Rank 0 asks for each tensor by its number, so that it can also stop asking when the disk is full.
void write_whole(const Path& folder, OutputFolder files, const World& world) {
  constexpr std::int64_t kNoMore = -1;
  std::vector<Tensor> shards;
  for (OutputFile& file : files) {
    for (OutputTensor& output : file.tensors) {
      if (!is_shard(output)) continue;
      output.compute = [&, number = std::ssize(shards)] {
        return world.rows_to_leader(shards[world.largest(number)]);
      };
      shards.push_back(output.tensor);
      output.tensor =
          output.tensor.new_empty(whole_shape(output.tensor, output.shard), at::device(at::kMeta));
    }
  }
  const auto write = [&] {
    if (world.leads()) write_folder(folder, files);
  };
  world.together(write, [&] {
    for (std::int64_t asked = 0; (asked = world.largest(kNoMore)) != kNoMore;)
      world.rows_to_leader(shards[asked]);
  });
}

}  // namespace ftune
