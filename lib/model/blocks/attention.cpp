#include "model/blocks/attention.hpp"

#include <utility>

#include "ops/output_gate.hpp"
#include "support/error.hpp"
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
  kValues,  // Only if they are not those of kProjected, and never kept.
  kSlots
};

ops::Norm add_if_any(const std::optional<NormDescription>& norm, Builder& builder) {
  return norm ? builder.add_norm(*norm) : ops::Norm();
}

ops::PagedKv paged_kv(const Pass& pass) {
  return {pass.cache->pages[pass.block], pass.cache->table, pass.batch.positions};
}

}  // namespace

Attention::Attention(const AttentionDescription& description, Builder& builder)
    : shape_(description.shape),
      norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder),
      query_norm_(add_if_any(description.query_norm, builder)),
      key_norm_(add_if_any(description.key_norm, builder)),
      value_norm_(add_if_any(description.value_norm, builder)),
      borrows_kv_(description.kv_source.has_value()),
      lends_kv_(description.is_kv_source),
      shared_keys_(description.kv_source.value_or(description.module) + ".keys"),
      shared_values_(description.kv_source.value_or(description.module) + ".values"),
      frequencies_(upload(description.frequencies, builder.options().device())),
      rope_amplitude_(description.rope_amplitude),
      scale_(description.scale),
      query_scaling_(description.query_scaling) {
  if (!description.rope_axes.empty())
    rope_axes_ = upload(description.rope_axes, builder.options().device());
  if (!has_head_norms() && (is_gated() || borrows_kv_ || lends_kv_ || description.value_norm))
    throw Error("gated attention, KV sharing and normed values need norms of the queries' heads");
  if ((lends_kv_ || shape_.values_are_keys) && !description.value_norm)
    throw Error("values that are shared, or are the keys, need a norm");
  if (shape_.sinks)
    sinks_ =
        builder.add_loose(description.module + ".sinks", Parameter::Role::matrix, {shape_.heads});
}

Sharing Attention::sharing() const {
  if (borrows_kv_) return {.reads = {shared_keys_, shared_values_}};
  return lends_kv_ ? Sharing{.leaves = {shared_keys_, shared_values_}} : Sharing();
}

Attention::Parts Attention::split(const Tensor& side_by_side) const {
  Tensor rest = by_head(side_by_side);
  const auto next = [&](std::int64_t heads) {
    return std::exchange(rest, rest.slice(1, heads)).narrow(1, 0, heads);
  };
  Parts parts;
  if (shape_.gate == OutputGate::after_each_query) {
    const Tensor pairs = next(2 * shape_.heads).unflatten(1, {shape_.heads, 2});
    parts = {.queries = pairs.select(2, 0), .gates = pairs.select(2, 1)};
  } else {
    parts.queries = next(shape_.heads);
  }
  if (!borrows_kv_) {
    parts.keys = next(shape_.kv_heads);
    parts.values = shape_.values_are_keys ? parts.keys : next(shape_.kv_heads);
  }
  if (shape_.gate == OutputGate::after_values) parts.gates = next(shape_.heads);
  return parts;
}

Tensor Attention::queries_and_keys(const Tensor& side_by_side) const {
  return by_head(side_by_side).narrow(1, 0, shape_.heads + shape_.kv_heads);
}

Tensor Attention::by_head(const Tensor& flat) const {
  return flat.unflatten(1, {-1, shape_.head_size});
}

// A token with the same position on every axis gets the bits of plain RoPE.
ops::Rotation Attention::rotation(const ops::Norm& head_norm, const Pass& pass) const {
  const Batch& batch = pass.batch;
  const Tensor& grid = batch.pictures.grid_positions;
  if (rope_axes_.defined() && grid.defined())
    return {grid, frequencies_, head_norm, rope_amplitude_, rope_axes_};
  const bool lags = rope_axes_.defined() && batch.lagging_positions.defined();
  return {lags ? batch.lagging_positions : batch.positions, frequencies_, head_norm,
          rope_amplitude_};
}

ops::Rotation Attention::value_norm_alone(const Pass& pass) const {
  return {pass.batch.positions, frequencies_.narrow(0, 0, 0), value_norm_};
}

ops::AttentionMask Attention::masking(const Pass& pass) const {
  ops::AttentionMask mask{pass.batch.rows, pass.batch.keys, scale_, shape_.window};
  if (shape_.bidirectional_pictures) mask.reach = pass.batch.pictures.reach;
  return mask;
}

bool Attention::rotates_into_cache(const Pass& pass) const {
  const bool norms_each_head = !has_head_norms() || query_norm_.weight.size(0) == shape_.head_size;
  return pass.decodes() && norms_each_head && !borrows_kv_ && !lends_kv_;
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
  Parts parts = split(saved[kProjected]);
  if (rotates_into_cache(pass)) {
    parts.queries = ops::rope_into_cache({parts.queries, rotation(query_norm_, pass)},
                                         {parts.keys, rotation(key_norm_, pass)},
                                         {parts.values, value_norm_alone(pass)}, paged_kv(pass));
  } else if (borrows_kv_) {
    parts.queries = ops::rope(parts.queries, rotation(query_norm_, pass));
    parts.keys = pass.shared->at(shared_keys_).value;
    saved[kValues] = pass.shared->at(shared_values_).value;
  } else if (has_head_norms()) {
    parts.queries = ops::rope(parts.queries, rotation(query_norm_, pass));
    parts.keys = ops::rope(parts.keys, rotation(key_norm_, pass));
    if (value_norm_.weight.defined())
      saved[kValues] = ops::rope(parts.values, value_norm_alone(pass));
  } else {
    ops::rope(queries_and_keys(saved[kProjected]), rotation({}, pass));
  }
  if (query_scaling_) ops::scale_queries(parts.queries, pass.batch.positions, *query_scaling_);
  saved[kQueries] = parts.queries;
  saved[kKeys] = parts.keys;
  pass.show("rotary positions", saved[kQueries]);
  pass.show("rotary positions", saved[kKeys]);
}

// Writes `gradient`, of which most parts of `of_rotated` are views.
void Attention::rotate_backward(const Tensor& projected, const Tensor& gradient,
                                const Parts& of_rotated, const Pass& pass) const {
  const Parts into = split(gradient);
  const Tensor& of_queries = of_rotated.queries;
  if (query_scaling_) ops::scale_queries(of_queries, pass.batch.positions, *query_scaling_);
  if (has_head_norms()) {
    const Parts parts = split(projected);
    ops::rope_backward(parts.queries, rotation(query_norm_, pass), of_queries, into.queries);
    if (!borrows_kv_) {
      const Tensor& of_values = of_rotated.values;
      ops::rope_backward(parts.keys, rotation(key_norm_, pass), into.keys, into.keys);
      if (value_norm_.weight.defined())
        ops::rope_backward(parts.values, value_norm_alone(pass), of_values, of_values);
      if (shape_.values_are_keys) into.keys.add_(of_values);
    }
  } else {
    const Tensor both = queries_and_keys(gradient);
    ops::rope_backward(queries_and_keys(projected), rotation({}, pass), both, both);
  }
  pass.show("rotary positions", gradient);
}

void Attention::share_backward(const Parts& of_rotated, const Pass& pass) const {
  if (!borrows_kv_ && !lends_kv_) return;
  const auto pass_on = [&](const Tensor& own, const std::string& name) {
    const Tensor& shared = pass.shared->at(name).gradient;
    if (const Tensor& scale = pass.gradient_scale; scale.defined()) {
      borrows_kv_ ? shared.addcdiv_(own, scale) : own.addcmul_(shared, scale);
    } else {
      borrows_kv_ ? shared.add_(own) : own.add_(shared);
    }
  };
  pass_on(of_rotated.keys, shared_keys_);
  pass_on(of_rotated.values, shared_values_);
}

ops::Heads Attention::heads(const Saved& saved) const {
  const Tensor values = saved[kValues].defined() ? saved[kValues] : split(saved[kProjected]).values;
  return {saved[kQueries], saved[kKeys], values, sinks_.value};
}

void Attention::attend(const Saved& saved, const Pass& pass) const {
  const ops::Heads own = heads(saved);
  if (pass.cache != nullptr && !rotates_into_cache(pass))
    ops::store_in_kv_cache(own.keys, own.values, paged_kv(pass));
  if (pass.decodes()) {
    ops::paged_attention(own.queries, paged_kv(pass), scale_, shape_.window, saved[kAttended],
                         own.sinks);
  } else {
    ops::attention(own, masking(pass), {saved[kAttended], saved[kLogSumExp]});
  }
}

Saved Attention::forward(Stream& stream, const Pass& pass) const {
  Saved saved;
  project(stream, saved, pass);
  const Activations attended = out_.new_input(pass);
  const Tensor result = by_head(attended.values());
  saved[kAttended] = is_gated() ? scratch_like(result) : result;
  saved[kLogSumExp] = scratch(saved[kAttended].sizes().slice(0, 2), frequencies_.options());
  attend(saved, pass);
  if (is_gated()) ops::output_gate(saved[kAttended], split(saved[kProjected]).gates, result);
  pass.show("attention", result);
  if (lends_kv_ && !pass.repeats) {
    (*pass.shared)[shared_keys_] = {saved[kKeys]};
    (*pass.shared)[shared_values_] = {saved[kValues]};
  }
  if (has_head_norms()) saved[kQueries] = saved[kKeys] = saved[kValues] = Tensor();
  if (!pass.keeps_all) saved.resize(kFirstSpare);

  stream.branch = scratch_like(stream.residual);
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
  if (!is_gated()) out_.backward_weights(gradient, saved[kAttended].flatten(1), pass);

  if (!saved[kQueries].defined()) rotate(saved, pass);
  const Activations projected_gradient = in_.new_gradient(pass);
  Parts into = split(projected_gradient.values());
  if (is_gated()) {
    // The gated result is done with before its memory takes the queries' gradient, which attention
    // can't write between the gates'.
    const Tensor gated = into.queries = scratch_like(attended_gradient);
    ops::output_gate_backward(saved[kAttended], split(saved[kProjected]).gates,
                              {attended_gradient, into.gates}, gated);
    out_.backward_weights(gradient, gated.flatten(1), pass);
  }
  if (borrows_kv_) into.keys = scratch_like(saved[kKeys]);
  if (borrows_kv_ || shape_.values_are_keys) into.values = scratch_like(saved[kValues]);
  ops::attention_backward(heads(saved), masking(pass), {saved[kAttended], saved[kLogSumExp]},
                          attended_gradient,
                          {into.queries, into.keys, into.values, sinks_.gradient});
  share_backward(into, pass);
  for (const Tensor& part : {into.queries, into.keys, into.values}) pass.show("attention", part);
  attended_gradient = saved[kAttended] = saved[kQueries] = saved[kKeys] = saved[kValues] = Tensor();
  rotate_backward(std::exchange(saved[kProjected], {}), projected_gradient.values(),
                  std::exchange(into, {}), pass);

  const Tensor normed_gradient =
      in_.backward_input(in_.fetch(pass), projected_gradient, saved[kInLowRank], pass);
  pass.show("q, k and v projections", normed_gradient);
  const Tensor normed = in_.learns() ? ops::scratch_for(norm_, saved[kInput]) : Tensor();
  ops::add_norm_backward(saved[kInput], norm_, normed_gradient, gradients.stream, normed);
  pass.show("norm", gradients.stream);
  in_.backward_weights(projected_gradient, normed, pass);
}

}  // namespace ftune
