#include "weights/safetensors.hpp"

#include <ATen/ops/arange.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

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
    for (const auto& [name, tensor, compute, shard] : some_tensors())
      CHECK(files.view(name).equal(tensor));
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

TEST_CASE("a header whose numbers don't describe the data is refused when the file is opened") {
  const Scratch scratch;
  const auto refuses = [&](const std::string& header, const std::string& reason) {
    const std::uint64_t length = header.size();
    const std::string start(reinterpret_cast<const char*>(&length), sizeof length);
    const Path file = scratch.write("file", start + header + "01234567");
    CHECK_THROWS_WITH(TensorFiles(file), Catch::Matchers::ContainsSubstring(reason));
  };
  const auto entry = [](std::string_view shape, std::string_view offsets) {
    return fmt::format(R"({{"dtype": "F32", "shape": {}, "data_offsets": {}}})", shape, offsets);
  };
  const auto one = [&](std::string_view shape, std::string_view offsets) {
    return R"({"a": )" + entry(shape, offsets) + "}";
  };
  for (const char* shape : {"[2.5]", "[1e300]", "[-1, -2]", "[true, 2]", "2"})
    refuses(one(shape, "[0, 8]"), "the shape of a is not a list of sizes");
  refuses(one("[2]", "[0.5, 8]"), "the data_offsets of a is not a list of sizes");
  refuses(one("[2]", "[0, 8, 9]"), "no start and end");
  refuses(one("[3]", "[0, 8]"), "a has 8 bytes, which is not [3] of F32");
  refuses(one("[0, 4611686018427387904, 4]", "[0, 0]"), "too large");
  refuses("[" + entry("[2]", "[0, 8]") + "]", "not a JSON object");
  refuses(fmt::format(R"({{"a": {}, "b": {}}})", entry("[2]", "[0, 8]"), entry("[1]", "[4, 8]")),
          "a and b overlap");
}

}  // namespace ftune
