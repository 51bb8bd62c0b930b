// greedy_probe MODEL DEVICE LENGTH PROMPT...: continues each prompt greedily in fp32, three at a
// time. A prompt is ids with spaces between them, and so is each line of the output.
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include <fmt/ranges.h>

#include "model/families/families.hpp"
#include "model/io/loading.hpp"
#include "rollout/rollout.hpp"
#include "tensor/device.hpp"

int main(int argc, char** argv) try {
  using namespace ftune;
  const std::vector<std::string> words(argv, argv + argc);
  const Path folder = words.at(1);
  const at::TensorOptions options = open_device(words.at(2), Precision::fp32);
  RolloutShape shape{.most_sequences = 3, .longest_completion = std::stoi(words.at(3))};
  std::vector<Request> requests;
  for (std::size_t i = 4; i < words.size(); ++i) {
    std::istringstream ids(words[i]);
    requests.push_back({{std::istream_iterator<std::int32_t>(ids), {}}});
    shape.longest_prompt = std::max(shape.longest_prompt, std::ssize(requests.back().prompt));
  }

  const Model model(describe_model(Config(folder / "config.json")), {}, options);
  const Model meta_model(model.description, {}, options.device(at::kMeta));
  load_base(model, open_weights(folder, model.description), model.description.tied);
  const Footprint footprint(meta_model, shape);
  const Tensor memory =
      model.head.weight.new_empty({footprint.bytes(footprint.ample_pages)}, at::kByte);
  Rollout rollout(model, meta_model, shape, memory, nullptr);
  const Sampling greedy{.max_new_tokens = shape.longest_completion, .temperature = 0};
  for (const auto& group : rollout.generate(requests, greedy).value_or(Completions())) {
    std::cout << fmt::format("{}\n", fmt::join(group.front().ids, " "));
  }
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
