#include "parallel/output.hpp"

#include <algorithm>

#include "weights/safetensors.hpp"

namespace ftune {
namespace {

bool is_shard(const OutputTensor& output) { return output.shard.has_value(); }

// A rank's rows of the pieces are no run of rows of their whole, so a part lists them one by one.
std::vector<OutputTensor> with_sharded_pieces_apart(const std::vector<OutputTensor>& tensors) {
  std::vector<OutputTensor> apart;
  for (const OutputTensor& output : tensors) {
    if (std::ranges::any_of(output.pieces, is_shard)) {
      apart.insert(apart.end(), output.pieces.begin(), output.pieces.end());
    } else {
      apart.push_back(output);
    }
  }
  return apart;
}

}  // namespace

OutputFolder own_files(const OutputFolder& files, const World& world) {
  OutputFolder own;
  for (OutputFile file : files) {
    file.tensors = with_sharded_pieces_apart(file.tensors);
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
void write_whole(OutputFolder files, const World& world,
                 const std::function<void(const OutputFolder&)>& write) {
  constexpr std::int64_t kNoMore = -1;
  std::vector<Tensor> shards;
  const auto gather_when_asked = [&](OutputTensor& output) {
    if (!is_shard(output)) return;
    output.compute = [&, number = std::ssize(shards)] {
      return world.rows_to_leader(shards[world.largest(number)]);
    };
    shards.push_back(output.tensor);
    output.tensor =
        output.tensor.new_empty(whole_shape(output.tensor, output.shard), at::device(at::kMeta));
  };
  for (OutputFile& file : files) {
    for (OutputTensor& output : file.tensors) {
      gather_when_asked(output);
      std::ranges::for_each(output.pieces, gather_when_asked);
    }
  }
  const auto write_on_leader = [&] {
    if (world.leads()) write(files);
  };
  world.together(write_on_leader, [&] {
    for (std::int64_t asked = 0; (asked = world.largest(kNoMore)) != kNoMore;)
      world.rows_to_leader(shards[asked]);
  });
}

}  // namespace ftune
