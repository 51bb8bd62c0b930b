#include "model/families/moe.hpp"

namespace ftune::families {

ExpertsDescription gated_experts(const std::string& module, const NormDescription& norm,
                                 std::int64_t inner) {
  return {
      .module = module,
      .norm = norm,
      .in = {module + ".gate_up_proj", {norm.width, {{"gate_proj", inner}, {"up_proj", inner}}}},
      .out = {module + ".down_proj", {inner, {{"down_proj", norm.width}}}}};
}

ops::Routing top_k_routing(const Config& config, const std::string& experts_key,
                           const std::string& chosen_key) {
  const ops::Routing routing{
      .experts = config.size(experts_key), .chosen = config.size(chosen_key), .normalizes = true};
  if (routing.chosen > routing.experts)
    config.refuse(chosen_key, "there are fewer experts than that");
  return routing;
}

ExpertsDescription experts_in_place_of(const MlpDescription& mlp, const Config& given) {
  const Config config = given.with_defaults(R"({"num_experts": 128, "num_experts_per_tok": 8})");
  ExpertsDescription block =
      gated_experts(mlp.module + ".experts", mlp.norm, config.size("moe_intermediate_size", 768));
  block.module = mlp.module;
  block.router = {mlp.module + ".gate"};
  block.routing =
      top_k_routing(config, config.has("num_local_experts") ? "num_local_experts" : "num_experts",
                    "num_experts_per_tok");
  block.routing.normalizes = config.flag("norm_topk_prob");
  block.activation = mlp.activation;
  return block;
}

double balance_weight(const Config& config) {
  return config.flag("output_router_logits") ? config.number("router_aux_loss_coef", 0.001) : 0;
}

}  // namespace ftune::families
