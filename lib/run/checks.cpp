#include "run/checks.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include <fmt/ranges.h>

#include "checkpoint/store.hpp"
#include "model/io/stacked_experts.hpp"
#include "planner/memory_plan.hpp"
#include "run/continuity.hpp"
#include "run/probe.hpp"
#include "run/ranks.hpp"
#include "run/saver.hpp"
#include "setup/devices.hpp"
#include "support/child.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/json.hpp"
#include "support/process.hpp"
#include "tensor/device.hpp"

namespace ftune {

extern const char* const kTransformersBridge;  // scripts/bridges/transformers_logits.py

namespace {

using Status = Check::Status;

void judge(Check& check, double value, double threshold) {
  check.value = value;
  check.threshold = threshold;
  check.status = value <= threshold ? Status::passed : Status::failed;  // NaN fails.
}

// Whatever keeps `run` from its verdict is the reason why the check was not run.
Check attempt(const std::string& name, const Subject& subject,
              const std::function<void(Check&)>& run) {
  Check check{.name = name};
  try {
    run(check);
  } catch (const std::exception& failure) {
    if (!subject.world.in_step_after(failure)) throw;
    check.status = Status::not_run;
    check.note = explain(failure);
  }
  release_spare_memory(subject.options.device());
  return check;
}

// The run's own, if the devices are as many.
std::vector<Partition> partitions_for(const ModelSource& source, const Subject& subject) {
  return partitions_for_inference(source, subject.recipe, subject.options,
                                  read_record(subject.checkpoint).layers);
}

// What has to be split or streamed would not fit one GPU in transformers either.
at::Device device_for_transformers(const ModelSource& source, const Subject& subject) {
  const bool fits = partitions_for(source, subject).empty() &&
                    placement_for_inference(source, subject.recipe, subject.options) == Placement();
  return fits ? subject.options.device() : at::Device(at::kCPU);
}

// Shards give the same logits as the whole, and fit wherever the run did.
Tensor logits_in_ftune(const ModelSource& source, const Subject& subject, const Probe& probe) {
  const bool sharded =
      subject.world.size() > 1 && subject.recipe.distributed.strategy != Strategy::replicate;
  std::optional<Model> model;
  subject.world.together([&] {
    Parallelism parallelism{subject.world, sharded, partitions_for(source, subject),
                            expert_ranks(subject.recipe)};
    if (!sharded && parallelism.partitions.empty()) {
      parallelism.placement = placement_for_inference(source, subject.recipe, subject.options,
                                                      subject.world.rank_info().local_ranks);
    }
    model =
        load_model(source, subject.options, Purpose::inference, subject.recipe.seed, parallelism);
  });
  if (probe.example.pictures.empty()) return probe_logits(model.value(), probe.example);
  return probe_logits(model.value(), probe.example, read_record(subject.checkpoint).chunking.tile);
}

std::string last_line(std::string text) {
  text.erase(text.find_last_not_of(" \n") + 1);
  return text.substr(text.rfind('\n') + 1);
}

struct PeerLogits {
  Tensor trained;
  Tensor untrained;
};

PeerLogits logits_in_transformers(const Subject& subject, const ModelSource& untrained,
                                  at::Device device) {
  const TemporaryFolder folder;
  Path trained = subject.exported;
  if (exists(part_of(trained / kOptimizerFile, 0))) {
    trained = folder.path() / "joined";
    OutputFolder files = model_in(subject.exported);
    for (OutputFile& file : files) stack_experts(file.tensors, untrained.description);
    write_folder(trained, files);
  }
  Json new_tokens = Json::array();
  for (const NewToken& token : untrained.new_tokens)
    new_tokens.push_back({{"id", token.id}, {"pieces", token.pieces}});
  const ModelDescription& model = untrained.description;
  const Json request{
      {"vocabulary", model.vocabulary},
      {"new_tokens", new_tokens},
      {"base", untrained.base_weights().folder()},
      {"trained", trained},
      {"probe", subject.checkpoint / kProbeFile},
      {"output", folder.path() / "logits.safetensors"},
      {"device", device.str()},
      {"precision", type_name(untrained.type_for_others(subject.options.dtype().toScalarType()))},
      {"processor", subject.exported},
      {"quantize", untrained.quantize},
      {"vision_modules",
       model.sees_pictures() ? model.tower.value().roots : std::vector<std::string>()}};
  const std::string python = python_program();
  release_spare_memory(subject.options.device());
  if (!run_program(python_command(python, kTransformersBridge, {request.dump()}),
                   folder.path() / "log")) {
    throw Error("{} failed: {}. FTUNE_PYTHON names a Python that has transformers and PEFT{}",
                python, last_line(read_file(folder.path() / "log")),
                model.sees_pictures() ? ", with Pillow and torchvision" : "");
  }
  const TensorFiles logits(folder.path() / "logits.safetensors");
  return {logits.view("trained").clone(), logits.view("untrained").clone()};
}

void compare_with_transformers(const Subject& subject, Check& check) {
  Probe live;
  ModelSource untrained;
  ModelSource trained;
  subject.world.together([&] {
    live = read_probe(subject.checkpoint);
    untrained = find_model(subject.recipe.model);
    if (untrained.random_weights)
      throw Error("with model.random_weights, transformers has no base to load");
    if (!untrained.fp8 && live.example.pictures.empty()) return;
    trained = find_trained_model(subject.exported, subject.recipe.model);
    trained = ready_for(live.example, trained, trained);
    untrained = ready_for(live.example, untrained, trained);
  });
  // Transformers has no products that round as these do, and their noise would hide a fault.
  if (untrained.fp8) {
    untrained.fp8 = trained.fp8 = false;
    const Tensor in_fp8 = std::exchange(live.logits, logits_in_ftune(trained, subject, live));
    check.note = fmt::format("both ran the adapter without FP8, which moves it by a KL of {:.3g}",
                             largest_kl(in_fp8, live.logits));
  }
  untrained.adapter.reset();
  untrained.lora.reset();
  const Tensor before = logits_in_ftune(untrained, subject, live);
  PeerLogits peer;
  subject.world.on_leader([&] {
    const at::Device device = device_for_transformers(untrained, subject);
    peer = logits_in_transformers(subject, untrained, device);
    if (device != subject.options.device())
      check.note += fmt::format("{}transformers ran on the CPU", check.note.empty() ? "" : "; ");
  });
  if (!subject.world.leads()) return;

  check.untrained_kl = largest_kl(before, peer.untrained);
  check.training_kl = largest_kl(live.logits, before);
  const double threshold =
      subject.recipe.verify.value_or(VerifyRecipe())
          .hf_kl_threshold.value_or(std::clamp(3 * *check.untrained_kl, 1e-5, 0.1));
  judge(check, largest_kl(live.logits, peer.trained), threshold);
  if (check.status == Status::passed && *check.training_kl <= threshold) {
    check.status = Status::inconclusive;
    check.note = "training moved the model so little that the untrained one would pass too";
  }
}

struct Trace {
  std::vector<double> losses;
  std::string state;  // A hash of the checkpoint that would follow.
};

Trace three_steps(const Trainer& trainer, std::int64_t after) {
  Trace trace;
  for (const std::int64_t step : {1, 2, 3})
    trace.losses.push_back(trainer.step(after + step).metrics.loss);
  Hash hash;
  const OutputFolder files = trainer.checkpoint_files({.step = after + 3}, "");
  for (const OutputFile& file : files) {
    stream_file(file, [&](const Tensor& bytes) {
      const Tensor host = bytes.cpu();
      hash.add({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
    });
  }
  trace.state = hash.hex();
  return trace;
}

}  // namespace

Check check_reload(const Subject& subject) {
  return attempt("reload", subject, [&](Check& check) {
    Probe live;
    ModelSource source;
    subject.world.together([&] {
      live = read_probe(subject.checkpoint);
      source = find_trained_model(subject.exported, subject.recipe.model);
      source = ready_for(live.example, source, source);
    });
    judge(check, largest_kl(live.logits, logits_in_ftune(source, subject, live)),
          subject.recipe.verify.value_or(VerifyRecipe()).kl_threshold);
    const auto changes = changed_facts(read_record(subject.checkpoint).environment,
                                       environment_facts(subject.options));
    if (!changes.empty())
      check.note = fmt::format("rounding differs, since {}", fmt::join(changes, ", and "));
  });
}

Check check_transformers(const Subject& subject) {
  return attempt("transformers", subject, [&](Check& check) {
    try {
      compare_with_transformers(subject, check);
    } catch (const c10::OutOfMemoryError&) {
      if (subject.recipe.model.quantization != Quantization::fp8 || subject.world.size() > 1) throw;
      Subject on_cpu = subject;
      on_cpu.options = subject.options.device(at::kCPU);
      on_cpu.recipe.distributed = {};
      compare_with_transformers(on_cpu, check);
      check.note += "; on the CPU, as it doesn't fit the GPU that way";
    }
  });
}

// Unbroken steps need a live state to start from, so one step from the checkpoint makes one.
Check check_resume(const Subject& subject, const std::function<void(const Trainer&)>& disturb) {
  return attempt("resume", subject, [&](Check& check) {
    RunRecord record = read_record(subject.checkpoint);
    Recipe recipe = subject.recipe;
    recipe.step_scheduler.max_steps = std::max(record.total_steps, record.step + 4);
    const World& world = subject.world;
    const auto setup = set_up(world, [&] {
      return set_up_training(recipe, subject.options.dtype().toScalarType(), world, record,
                             subject.checkpoint);
    });
    const MemoryPlan memory = settle_memory(*setup, subject.options, world, record.chunking);
    // Other hosts can't see this one's temporary files.
    std::optional<TemporaryFolder> folder;
    const Path saved = world.from_leader([&] {
      folder.emplace(world.rank_info().one_host() ? std::filesystem::temp_directory_path()
                                                  : subject.checkpoint.parent_path());
      return folder.value().path() / "checkpoint";
    });

    const Trace unbroken = [&] {
      const Trainer trainer(*setup, subject.options, world, memory, subject.checkpoint);
      trainer.step(++record.step);
      Saver saver(trainer, memory);
      saver.save(saved, record, "");
      Trace trace = three_steps(trainer, record.step);
      world.together([&] { saver.wait(); });
      return trace;
    }();
    const Trainer trainer(*setup, subject.options, world, memory, saved);
    if (disturb) disturb(trainer);
    const Trace resumed = three_steps(trainer, record.step);

    double largest = 0;
    for (std::size_t i = 0; i < resumed.losses.size(); ++i) {
      const double gap = std::abs(resumed.losses[i] - unbroken.losses[i]);
      if (std::isnan(gap) || gap > largest) largest = gap;
    }
    judge(check, largest, 0);
    if (world.any(resumed.state != unbroken.state)) {
      check.status = Status::failed;
      check.note = "the weights or the optimizer's state differ";
    }
  });
}

std::vector<Check> all_checks(const Subject& subject) {
  std::vector checks{check_reload(subject), check_transformers(subject)};
  if (!subject.recipe.verify.value_or(VerifyRecipe()).no_check_resume)
    checks.push_back(check_resume(subject));
  return checks;
}

}  // namespace ftune
