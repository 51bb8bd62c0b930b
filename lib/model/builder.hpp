#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/description.hpp"
#include "ops/four_bit.hpp"
#include "ops/norm.hpp"
#include "parallel/fully_sharded.hpp"
#include "plan/placement.hpp"
#include "recipe/recipe.hpp"
#include "tensor/parameter.hpp"
#include "weights/peft.hpp"

namespace ftune {

class WeightStreamer;

// What is held in bf16 instead of fp32, of the matrices of a 16-bit model that trains all weights.
struct CompactState {
  bool moments = false;
  bool gradients = false;  // Only for one rank: collectives sum in fp32.
};

// Which of a model's weights differ from the base model's, and whether they are still changing.
struct Tuning {
  std::optional<LoraRecipe> lora;  // Without it, all of them.
  bool training = false;
  bool fp8 = false;  // Whether the blocks' frozen projections are held, and multiplied, in FP8.
  // Of each target of an adapter that was loaded.
  peft::LoraSizes sizes;
  peft::TrainableTokens tokens;  // Only of tables that aren't tuned whole.
  CompactState compact;
  // The modules that hold the vision tower, if the model runs it. It is frozen unless a name has
  // the last part of one, as "visual.merger" has.
  std::vector<std::string> tower;
  std::vector<std::string> unfreeze;  // Such names, for a model without `lora`.

  bool is_in_tower(std::string_view module) const;
  // Whether a name in a `lora` section means this module.
  bool reaches(const std::string& name, std::string_view module) const;
  // Whether the module's own weights are tuned.
  bool tunes(std::string_view module) const;
  // Whether a projection gets an adapter.
  bool adapts(std::string_view module) const;
  // The head gets one only if a target names it.
  bool adapts_head(const ModelDescription& model) const;
  // That adapter's rank and scale.
  peft::LoraSize size(std::string_view module) const;
};

// Whether a name in a `lora` section has the last part of one of a tower's roots.
bool names_tower(std::string_view name, const std::vector<std::string>& roots);

// Gives the projection's weight `name` in four bits, or nothing if it is to stay dense.
using Quantizer = std::function<std::optional<ops::FourBit>(
    const std::string& name, std::int64_t rows, std::int64_t columns)>;

struct PackedWeight {
  std::string name;
  ops::FourBit weight;
  std::int64_t unit = 0;
  bool on_host = false;  // Its codes and scales.
};

// Parameters whose values are codes in FP8, under one scale.
struct Fp8Group {
  std::vector<std::string> names;
  Tensor scale;  // fp32 [1]. Every rank has it.
};

// What an adapter adds to a weight: scale · b · a.
struct Update {
  Tensor a;
  Tensor b;
  double scale = 0;
};
using Updates = std::map<std::string, Update>;  // By the weight's name.

// A device, and how many neighbouring layers it has. One device can be several partitions.
struct Partition {
  at::Device device = at::kCPU;
  std::int64_t layers = 0;
};

// By unit, whose training state lies in pinned host memory, where the same kernels work on it over
// the bus. That changes no bit. It applies to the matrices of a model that trains all weights.
struct StateOffload {
  std::vector<bool> optimizer;  // Moments, and masters or their remainders.
  std::vector<bool> gradients;  // Those in bf16.

  bool has_optimizer(std::int64_t unit) const {
    return unit < std::ssize(optimizer) && optimizer[unit];
  }
  bool has_gradients(std::int64_t unit) const {
    return unit < std::ssize(gradients) && gradients[unit];
  }
};

// How a model lies on a run's ranks, or on one rank's devices.
struct Parallelism {
  World world;
  bool sharded = false;
  // The first also has the embedding, the head and the loss. With none, that one has everything.
  std::vector<Partition> partitions;
  // How many ranks share out each layer's experts. Unless it is sharded, such a model is a meta
  // model of all weights, whose passes take the memory that they would on one of those ranks.
  std::int64_t expert_ranks = 1;
  StateOffload state_offload;
  Placement placement;

  std::int64_t partition_of(std::int64_t unit) const;
};

// Makes a model's parameters while its blocks are constructed, and lists them.
class Builder {
 public:
  Builder(Tuning tuning, at::TensorOptions options, Quantizer quantizer = {},
          Parallelism parallelism = {}, Units units = {});
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  // What follows belongs to this unit, and lies on this device.
  void enter(std::int64_t unit, at::Device device);

  // The residual stream is in fp32, though the weights are in fp16.
  void widen_stream() { widens_stream_ = true; }
  bool widens_stream() const { return widens_stream_; }

  const Tuning& tuning() const { return tuning_; }
  const at::TensorOptions& options() const { return options_; }

  // In the type that the model computes in.
  Tensor empty(at::IntArrayRef shape) { return empty(shape, options_.dtype().toScalarType()); }
  // The same for projections' weights, which a streamed layer keeps on the host unless they are
  // being trained.
  Tensor empty_weights(at::IntArrayRef shape, bool tuned);
  double rounded(double number) const;
  // In fp32 and zeroed; undefined unless the model is for training.
  Tensor gradient(at::IntArrayRef shape);
  // Likewise, but in bf16 if the tuning allows.
  GradientSum gradient_sum(at::IntArrayRef shape);
  // A part of the model that scales its own gradients counts these before it adds its parameters,
  // and afterwards claims all that came since. It doesn't get those of parts within it that did so.
  std::size_t unclaimed_gradients() const { return unclaimed_.size(); }
  std::vector<Tensor> claim_gradients(std::size_t first);

  // Lists `parameter`, with whatever a tuned one needs and doesn't have yet. It returns what to
  // compute with; of a sharded model, it lists only this rank's rows, and of a streamed layer,
  // where the values are for good.
  Parameter add(Parameter parameter);
  // The same for a matrix whose gradient only ops/gradient_sum.hpp adds to.
  Parameter add_matrix(Parameter parameter);
  ops::Norm add_norm(const NormDescription& norm);
  // Lists a tensor that is no module's weight for PEFT, so only training all weights changes it.
  Parameter add_loose(const std::string& name, Parameter::Role role, at::IntArrayRef shape);
  // Lists a table of which a token reads one row. Unless it is trained, it stays on the host.
  Parameter add_lookup_table(const std::string& module, at::IntArrayRef shape);
  // Lists a tensor that is always in fp32, and never trained.
  Tensor add_constant(const std::string& name, at::IntArrayRef shape, double neutral = 0);
  // The same for a number, which files hold with no dimensions: [1].
  Tensor add_scalar(const std::string& name, double neutral);
  // Lists a frozen projection's weight, if it is held in four bits.
  std::optional<ops::FourBit> add_packed(const std::string& module, std::int64_t outputs,
                                         std::int64_t inputs);
  // Room for a Linear's weights, if they are held in FP8. Each part's rows are still to be added.
  ops::Fp8 add_fp8(const LinearDescription& linear);
  void add_update(const std::string& module, Update update);

  // Which of a layer's `count` experts this rank works for. Throws InputError if they don't divide.
  Tile own_experts(std::int64_t count) const;
  // What `add` makes is held only by the ranks that work for the same experts.
  void for_experts(const std::function<void()>& add);
  // Notes the weight of another rank's expert. A tuned one is listed, with no rows.
  void add_absent(const std::string& name, at::IntArrayRef shape, bool tuned);
  // Returns how to reach the unit's experts; nothing, if they are all here.
  TokenDispatcher::Send add_service(TokenDispatcher::Service service);

  const std::vector<std::string>& absent() const { return absent_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const std::vector<PackedWeight>& packed() const { return packed_; }
  const std::vector<Fp8Group>& fp8_groups() const { return fp8_groups_; }
  const Updates& updates() const { return updates_; }
  // Comes last.
  std::unique_ptr<Exchange> make_exchange(bool trains_tower);

 private:
  Tensor empty(at::IntArrayRef shape, at::ScalarType type);
  Tensor new_state(at::IntArrayRef shape, at::ScalarType type, bool on_host) const;
  void add_master(Parameter& held) const;
  Tensor empty_frozen(at::IntArrayRef shape, at::ScalarType type);
  bool is_streamed() const;
  void move_unit_to_host();
  std::unique_ptr<Exchange> exchange_between_ranks(bool trains_tower);

  Tuning tuning_;
  at::TensorOptions options_;
  bool widens_stream_ = false;
  Quantizer quantizer_;
  World world_;
  Units units_;
  std::int64_t unit_ = Units::kEmbedding;
  std::int64_t expert_ranks_;
  StateOffload state_offload_;
  Placement placement_;
  std::unique_ptr<WeightStreamer> streamer_;        // If any layer is streamed.
  std::vector<FullySharded::Buffers> all_buffers_;  // Everyone's, and then the expert replicas'.
  FullySharded::Buffers* buffers_ = nullptr;        // For what is added now, if it is gathered.
  std::shared_ptr<TokenDispatcher> dispatcher_;
  std::vector<std::string> absent_;
  std::vector<Parameter> parameters_;
  std::vector<Tensor> unclaimed_;
  std::vector<PackedWeight> packed_;
  std::vector<Fp8Group> fp8_groups_;
  Updates updates_;
};

}  // namespace ftune
