#include "model/attention.hpp"

#include <ATen/ops/cat.h>

#include "tensor/device.hpp"

namespace ftune {
namespace {

enum Slot : std::uint8_t {
  kSum,
  kInLowRank,
  kProjected,
  kQueries,  // Turned. Without head norms, these two are views of kProjected.
  kKeys,
  kAttended,
  kLogNormalizers,
  kOutLowRank
};

Tensor remember(Tensor& earlier, const Tensor& latest) {
  earlier = earlier.defined() ? at::cat({earlier, latest}) : latest.contiguous();
  return earlier;
}

}  // namespace

Attention::Attention(const AttentionDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder),
      query_norm_(description.query_norm ? builder.add_norm(*description.query_norm) : ops::Norm()),
      key_norm_(description.key_norm ? builder.add_norm(*description.key_norm) : ops::Norm()),
      frequencies_(upload(description.frequencies, builder.options().device())),
      scale_(description.scale),
      window_(description.window) {}

Attention::Flat Attention::split(const Tensor& side_by_side) const {
  const std::int64_t key_width = (in_.outputs() - out_.inputs()) / 2;
  const auto parts = side_by_side.split_with_sizes({out_.inputs(), key_width, key_width}, 1);
  return {parts[0], parts[1], parts[2]};
}

Tensor Attention::by_head(const Tensor& flat) const {
  return flat.unflatten(1, {-1, 2 * frequencies_.size(0)});
}

ops::Rotation Attention::rotation(const ops::Norm& head_norm, const Pass& pass) const {
  return {pass.batch.positions, frequencies_, head_norm};
}

ops::Visibility Attention::visibility(const Pass& pass) const {
  return {pass.batch.rows, pass.batch.keys, scale_, window_};
}

Saved Attention::forward(Stream& stream, const Pass& pass) const {
  const Activations normed = in_.new_input(pass);
  const Tensor sum = ops::add_norm(stream.residual, stream.branch, norm_, normed.values());
  const auto [projected, in_low_rank] = in_.forward(normed, pass);

  const Flat flat = split(projected);
  ops::Heads heads{.queries = by_head(ops::rope(flat.queries, rotation(query_norm_, pass))),
                   .keys = by_head(ops::rope(flat.keys, rotation(key_norm_, pass))),
                   .values = by_head(flat.values)};
  if (pass.cache != nullptr) {
    heads.keys = remember(pass.cache->keys, heads.keys);
    heads.values = remember(pass.cache->values, heads.values);
  }
  const Activations mixed = out_.new_input(pass);
  const Tensor attended = by_head(mixed.values());
  const Tensor log_normalizers =
      scratch({attended.size(0), attended.size(1)}, sum.options().dtype(at::kFloat));
  ops::attention(heads, visibility(pass), {attended, log_normalizers});

  const auto [branch, out_low_rank] = out_.forward(mixed, pass);
  stream = {sum, branch};
  return {sum,        in_low_rank, projected,       heads.queries,
          heads.keys, attended,    log_normalizers, out_low_rank};
}

void Attention::backward(const Saved& saved, const Activations& gradient, const Pass& pass) const {
  const Tensor attended_gradient = by_head(out_.backward_input(gradient, pass));
  out_.backward_weights(gradient, saved[kAttended].flatten(1), saved[kOutLowRank], pass);

  const Flat flat = split(saved[kProjected]);
  const Activations projected_gradient = in_.new_gradient(pass);
  const Flat into = split(projected_gradient.values());
  ops::attention_backward({saved[kQueries], saved[kKeys], by_head(flat.values)}, visibility(pass),
                          {saved[kAttended], saved[kLogNormalizers]}, attended_gradient,
                          {by_head(into.queries), by_head(into.keys), by_head(into.values)});
  ops::rope_backward(flat.queries, rotation(query_norm_, pass), into.queries, into.queries);
  ops::rope_backward(flat.keys, rotation(key_norm_, pass), into.keys, into.keys);

  const Tensor normed = ops::add_norm_backward(
      saved[kSum], norm_, in_.backward_input(projected_gradient, pass), gradient.values());
  in_.backward_weights(projected_gradient, normed, saved[kInLowRank], pass);
}

BlockFootprint Attention::footprint() const {
  const std::int64_t queries = out_.inputs();
  const std::int64_t turned = query_norm_.weight.defined() ? (in_.outputs() + queries) / 2 : 0;
  const std::int64_t normalizers = queries / frequencies_.size(0);
  // The deterministic backward kernel keeps several fp32 copies of the queries' gradient.
  return {.saved = in_.inputs() + in_.margin() + in_.outputs() + turned + queries + normalizers +
                   out_.margin(),
          .working = 2 * in_.outputs() + 14 * queries + 4 * in_.inputs()};
}

}  // namespace ftune
