#include "model/blocks/attention.hpp"

#include <utility>

#include "tensor/device.hpp"

namespace ftune {
namespace {

enum Slot : std::uint8_t {
  kInput,
  kAttended,
  kLogSumExp,
  kOutLowRank,
  kFirstSpare,  // From here on, they are cheap to compute again.
  kInLowRank = kFirstSpare,
  kProjected,
  // Rotated. Without head norms, these two are views of kProjected; with them, they are never kept.
  kQueries,
  kKeys,
  kSlots
};

}  // namespace

Attention::Attention(const AttentionDescription& description, Builder& builder)
    : shape_(description.shape),
      norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder),
      query_norm_(description.query_norm ? builder.add_norm(*description.query_norm) : ops::Norm()),
      key_norm_(description.key_norm ? builder.add_norm(*description.key_norm) : ops::Norm()),
      frequencies_(upload(description.frequencies, builder.options().device())),
      scale_(description.scale),
      query_scaling_(description.query_scaling) {}

Attention::Flat Attention::split(const Tensor& side_by_side) const {
  const std::int64_t key_width = shape_.kv_heads * shape_.head_size;
  const auto parts =
      side_by_side.split_with_sizes({shape_.heads * shape_.head_size, key_width, key_width}, 1);
  return {parts[0], parts[1], parts[2]};
}

Tensor Attention::queries_and_keys(const Tensor& side_by_side) const {
  return side_by_side.narrow(1, 0, (shape_.heads + shape_.kv_heads) * shape_.head_size);
}

Tensor Attention::by_head(const Tensor& flat) const {
  return flat.unflatten(1, {-1, shape_.head_size});
}

ops::Rotation Attention::rotation(const ops::Norm& head_norm, const Pass& pass) const {
  return {pass.batch.positions, frequencies_, head_norm};
}

ops::AttentionMask Attention::masking(const Pass& pass) const {
  return {pass.batch.rows, pass.batch.keys, scale_, shape_.window};
}

// Fills the input's slot and the spare ones.
void Attention::project(Stream& stream, Saved& saved, const Pass& pass) const {
  saved.resize(kSlots);
  {
    const Activations normed = in_.new_input(pass);
    const ops::Fp8 codes = in_.new_quantized_input(pass);
    stream = {ops::add_norm(stream.residual, stream.branch, norm_, normed.values(), codes)};
    pass.show("norm", normed.values());
    saved[kInput] = stream.residual;
    saved[kProjected] = in_.new_output(pass);
    saved[kInLowRank] = in_.new_low_rank(pass);
    in_.forward(in_.fetch(pass), normed, saved[kProjected], saved[kInLowRank], pass, codes);
    pass.show("q, k and v projections", saved[kProjected]);
  }
  rotate(saved, pass);
}

void Attention::rotate(Saved& saved, const Pass& pass) const {
  Flat flat = split(saved[kProjected]);
  if (has_head_norms()) {
    flat.queries = ops::rope(flat.queries, rotation(query_norm_, pass));
    flat.keys = ops::rope(flat.keys, rotation(key_norm_, pass));
  } else {
    ops::rope(queries_and_keys(saved[kProjected]), rotation({}, pass));
  }
  if (query_scaling_) ops::scale_queries(flat.queries, pass.batch.positions, *query_scaling_);
  saved[kQueries] = by_head(flat.queries);
  saved[kKeys] = by_head(flat.keys);
  pass.show("rotary positions", saved[kQueries]);
  pass.show("rotary positions", saved[kKeys]);
}

void Attention::rotate_backward(const Tensor& projected, const Tensor& gradient,
                                const Pass& pass) const {
  const Flat into = split(gradient);
  if (query_scaling_) ops::scale_queries(into.queries, pass.batch.positions, *query_scaling_);
  if (has_head_norms()) {
    const Flat flat = split(projected);
    ops::rope_backward(flat.queries, rotation(query_norm_, pass), into.queries, into.queries);
    ops::rope_backward(flat.keys, rotation(key_norm_, pass), into.keys, into.keys);
  } else {
    const Tensor both = queries_and_keys(gradient);
    ops::rope_backward(queries_and_keys(projected), rotation({}, pass), both, both);
  }
  pass.show("rotary positions", gradient);
}

ops::Heads Attention::heads(const Saved& saved) const {
  return {saved[kQueries], saved[kKeys], by_head(split(saved[kProjected]).values)};
}

void Attention::attend(const Saved& saved, const Pass& pass) const {
  const ops::Heads own = heads(saved);
  if (pass.cache != nullptr) {
    const ops::PagedKv paged{pass.cache->pages[pass.block], pass.cache->table,
                             pass.batch.positions};
    ops::store_in_kv_cache(own.keys, own.values, paged);
    if (pass.decodes()) {
      ops::paged_attention(own.queries, paged, scale_, shape_.window, saved[kAttended]);
      return;
    }
  }
  ops::attention(own, masking(pass), {saved[kAttended], saved[kLogSumExp]});
}

Saved Attention::forward(Stream& stream, const Pass& pass) const {
  Saved saved;
  project(stream, saved, pass);
  const Activations attended = out_.new_input(pass);
  saved[kAttended] = by_head(attended.values());
  saved[kLogSumExp] = scratch(saved[kAttended].sizes().slice(0, 2), frequencies_.options());
  attend(saved, pass);
  pass.show("attention", saved[kAttended]);
  if (has_head_norms()) saved[kQueries] = saved[kKeys] = Tensor();
  if (!pass.keeps_all) saved.resize(kFirstSpare);

  stream.branch = out_.new_output(pass);
  saved[kOutLowRank] = out_.new_low_rank(pass);
  out_.forward(out_.fetch(pass), attended, stream.branch, saved[kOutLowRank], pass);
  pass.show("output projection", stream.branch);
  return saved;
}

// With long sequences this is where memory peaks, so each tensor goes as soon as it can.
void Attention::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  const Activations& gradient = gradients.branch;
  if (saved.size() < kSlots) {
    Stream input{saved[kInput]};
    project(input, saved, pass);
  }
  Tensor attended_gradient =
      by_head(out_.backward_input(out_.fetch(pass), gradient, saved[kOutLowRank], pass));
  pass.show("output projection", attended_gradient);
  out_.backward_weights(gradient, saved[kAttended].flatten(1), pass);

  if (!saved[kQueries].defined()) rotate(saved, pass);
  const Activations projected_gradient = in_.new_gradient(pass);
  const Flat into = split(projected_gradient.values());
  ops::attention_backward(heads(saved), masking(pass), {saved[kAttended], saved[kLogSumExp]},
                          attended_gradient,
                          {by_head(into.queries), by_head(into.keys), by_head(into.values)});
  pass.show("attention", projected_gradient.values());
  attended_gradient = saved[kAttended] = saved[kQueries] = saved[kKeys] = Tensor();
  rotate_backward(std::exchange(saved[kProjected], {}), projected_gradient.values(), pass);

  const Tensor normed_gradient =
      in_.backward_input(in_.fetch(pass), projected_gradient, saved[kInLowRank], pass);
  pass.show("q, k and v projections", normed_gradient);
  const Tensor normed =
      ops::add_norm_backward(saved[kInput], norm_, normed_gradient, gradients.stream);
  pass.show("norm", gradients.stream);
  in_.backward_weights(projected_gradient, normed, pass);
}

}  // namespace ftune
