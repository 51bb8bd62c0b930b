#include "weights/safetensors.hpp"

#include <ATen/ops/arange.h>
#include <catch2/catch_test_macros.hpp>

#include "tests/scratch.hpp"
#include "weights/folder.hpp"

namespace ftune {
namespace {

std::vector<OutputTensor> some_tensors() {
  const Tensor table = at::arange(60, at::kFloat).view({6, 10});
  return {{"odd", table[0].narrow(0, 0, 3).to(at::kBFloat16)},
          {"slice", table.narrow(1, 2, 5)},
          {"scalar", table[3][3].to(at::kLong)}};
}

}  // namespace

TEST_CASE("tensors of any layout read back, from one file or from shards") {
  for (const std::int64_t shard_bytes : {1 << 20, 100}) {
    const Scratch scratch;
    for (const OutputFile& file : model_weight_files(some_tensors(), shard_bytes))
      write_output(scratch.path(), file);
    CHECK(exists(scratch.path() / "model-00002-of-00003.safetensors") == (shard_bytes == 100));
    const TensorFiles files = TensorFiles::of_model(scratch.path());
    for (const OutputTensor& written : some_tensors())
      CHECK(files.view(written.name).equal(written.tensor));
  }
}

TEST_CASE("a file cut short at any byte is refused") {
  const Scratch scratch;
  write_output(scratch.path(), {"whole", "", some_tensors()});
  const std::string bytes = read_file(scratch.path() / "whole");
  const Path cut = scratch.write("cut", bytes);
  for (std::size_t size = bytes.size(); size-- > 0;) {
    resize_file(cut, size);
    CHECK_THROWS_AS(TensorFiles(cut), InputError);
  }
}

}  // namespace ftune
