// logits_probe MODEL DEVICE OUTPUT ID...: writes the model's logits for the ids, in fp32.
#include <iostream>
#include <string>
#include <vector>

#include "run/probe.hpp"
#include "setup/model_source.hpp"
#include "tensor/device.hpp"
#include "weights/folder.hpp"

int main(int argc, char** argv) try {
  using namespace ftune;
  const std::vector<std::string> words(argv, argv + argc);
  std::vector<std::int32_t> ids;
  for (std::size_t i = 4; i < words.size(); ++i) ids.push_back(std::stoi(words[i]));

  const Model model = load_model(find_model({.name = words.at(1)}),
                                 open_device(words.at(2), Precision::fp32), Purpose::inference, 0);
  ids.push_back(0);  // So that the last id predicts something too.
  const Tensor logits = probe_logits(model, {ids, std::vector<std::uint8_t>(ids.size(), 1)});
  const Path output = words.at(3);
  write_output(output.parent_path(), {output.filename(), "", {{"logits", logits}}});
} catch (const std::exception& failure) {
  std::cerr << ftune::explain(failure) << '\n';
  return 1;
}
