// adamw_probe ELEMENTS RATE DECAY: 8-bit AdamW on one vector, in raw fp32. It reads the weights,
// and then answers each gradient that it reads with the weights after the update.
#include <cmath>
#include <iostream>
#include <string>
#include <vector>

#include <ATen/ops/empty.h>

#include "optim/guarded_adamw.hpp"

int main(int argc, char** argv) try {
  using namespace ftune;
  const std::vector<std::string> words(argv, argv + argc);
  const Tensor weights = at::empty({std::stol(words.at(1))}, at::kFloat);
  const Tensor gradient = weights.clone();
  const optim::AdamWSettings settings{std::stod(words.at(2)), 0.9, 0.999, 1e-8,
                                      std::stod(words.at(3))};
  const optim::GuardedAdamW adamw({{"w", weights, weights, gradient, true, true}});

  const auto bytes = static_cast<std::streamsize>(weights.nbytes());
  std::cin.read(static_cast<char*>(weights.data_ptr()), bytes);
  while (std::cin.read(static_cast<char*>(gradient.data_ptr()), bytes)) {
    adamw.update(settings, INFINITY, weights.new_ones({}, at::kDouble));
    std::cout.write(static_cast<const char*>(weights.data_ptr()), bytes).flush();
  }
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
