// bitsandbytes_probe INPUT OUTPUT: for each matrix NAME.source in INPUT, writes NAME's 4-bit parts
// and its fp32 weights. They are read if INPUT holds NAME in 4 bits, and quantized otherwise.
#include <iostream>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "weights/bitsandbytes.hpp"
#include "weights/folder.hpp"

namespace ftune {
namespace {

ops::FourBit read_or_quantize(const TensorFiles& files, const std::string& name,
                              const Tensor& source, at::Device device) {
  if (is_four_bit(files, name)) {
    return read_four_bit(files, name, source.size(0), source.size(1), device);
  }
  ops::FourBit weight = ops::empty_nf4(source.size(0), source.size(1), device);
  ops::quantize(weight, [&](Tile tile) { return tile.of(source); });
  return weight;
}

std::vector<NamedTensor> results_for(const TensorFiles& files, const std::string& name) {
  const Tensor source = files.view(name + ".source");
  const std::int64_t planned = read_or_quantize(files, name, source, at::kMeta).bytes();
  const ops::FourBit weight = read_or_quantize(files, name, source, at::kCPU);
  const Tensor output = source.new_empty(source.sizes(), at::kFloat);
  ops::dequantize(weight, output);
  return {{"weights", output},
          {"codes", weight.codes},
          {"scales", weight.scales},
          {"group_maxima", weight.group_maxima},
          {"scale_table", weight.scale_table},
          {"offset", weight.offset},
          {"planned_bytes", output.new_full({}, planned, at::kLong)},
          {"tensors", output.new_full({}, std::ssize(four_bit_tensors(files, name)), at::kLong)}};
}

}  // namespace
}  // namespace ftune

int main(int argc, char** argv) try {
  using namespace ftune;
  const std::vector<std::string> words(argv, argv + argc);
  const TensorFiles files(words.at(1));
  std::vector<OutputTensor> results;
  for (const std::string& source : files.names()) {
    if (!source.ends_with(".source")) continue;
    const std::string name = source.substr(0, source.rfind('.'));
    for (const auto& [part, tensor, shard] : results_for(files, name)) {
      if (tensor.defined()) results.push_back({fmt::format("{}.{}", name, part), tensor});
    }
  }
  const Path output = words.at(2);
  write_output(output.parent_path(), {output.filename(), "", results});
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
