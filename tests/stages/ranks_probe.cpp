// ranks_probe RECIPE [OVERRIDE...]: as JSON, the bytes that rank 0 holds, and in what order its
// blocks compute and LibTorch's profiler sees its collectives start.
#include <iostream>
#include <set>
#include <string>
#include <vector>

#include <ATen/record_function.h>

#include "recipe/load.hpp"
#include "run/ranks.hpp"
#include "run/trainer.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

std::vector<std::string>& trace() {
  static std::vector<std::string> events;
  return events;
}

std::unique_ptr<at::ObserverContext> note_collective(const at::RecordFunction& call) {
  if (std::string_view(call.name()).starts_with("ftune::")) trace().emplace_back(call.name());
  return nullptr;
}

Json held_bytes(const Trainer& trainer) {
  std::set<const void*> seen;
  const auto bytes = [&](const Tensor& tensor) {
    const bool is_new = tensor.defined() && seen.insert(tensor.storage().data()).second;
    return is_new ? static_cast<std::int64_t>(tensor.storage().nbytes()) : 0;
  };
  std::int64_t weights = 0;
  std::int64_t optimizer = 0;
  for (const Parameter& parameter : trainer.engine().model().parameters) {
    weights += bytes(parameter.value);
    optimizer += bytes(parameter.gradient) + bytes(parameter.master);
  }
  for (const PackedWeight& packed : trainer.engine().model().packed)
    weights += bytes(packed.weight.codes) + bytes(packed.weight.scales);
  for (const NamedTensor& state : trainer.optimizer().state()) optimizer += bytes(state.tensor);
  return {{"weights", weights}, {"optimizer", optimizer}};
}

void watch(Job& job, const Recipe& recipe) {
  const at::TensorOptions options = start_ranks(job, recipe);
  const Setup setup(recipe, options.dtype().toScalarType(), find_model(recipe.model, recipe.lora),
                    Purpose::training, 0);
  const Trainer trainer(setup, options, job.world(), settle_memory(setup, options, job.world()),
                        std::nullopt);
  const Example example = setup.data.train[0];
  const auto gradients = [](const Tensor& chunk, std::int64_t /*first*/) { return chunk; };
  const auto note_block = [](const Place& place, const Tensor& /*result*/) {
    trace().push_back(std::string(place.module) + (place.backward ? " backward" : ""));
  };
  at::addThreadLocalCallback(at::RecordFunctionCallback(note_collective));
  trainer.engine().accumulate_step(1, [&](std::int64_t /*part*/) {
    trainer.engine().accumulate(pack({&example, 1}, options.device()), gradients, note_block);
  });
  Json seen = held_bytes(trainer);
  seen["trace"] = trace();
  if (job.world().leads()) std::cout << seen << '\n';
}

}  // namespace
}  // namespace ftune

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const ftune::Recipe recipe = ftune::load_recipe(words.at(1), std::span(words).subspan(2));
  ftune::Job::run([&](ftune::Job& job) { ftune::watch(job, recipe); });
} catch (const std::exception& failure) {
  std::cerr << ftune::explain(failure) << '\n';
  return 1;
}
