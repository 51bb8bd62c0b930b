// resume_fault_probe CHECKPOINT: the resume check, on a resume that loses the optimizer's moments.
#include <iostream>
#include <span>

#include "run/checks.hpp"
#include "run/trained.hpp"
#include "tensor/device.hpp"

int main(int argc, char** argv) try {
  using namespace ftune;
  const Path checkpoint = std::span(argv, argc).back();
  const Recipe recipe = find_trained(checkpoint).recipe();
  const Subject subject{checkpoint, checkpoint, recipe,
                        open_device(recipe.device, recipe.model.precision)};
  std::cout << to_json({check_resume(subject, [](const Trainer& resumed) {
    for (const auto& [name, tensor, shard] : resumed.optimizer().state()) tensor.zero_();
  })});
} catch (const std::exception& failure) {
  std::cerr << ftune::explain(failure) << '\n';
  return 1;
}
