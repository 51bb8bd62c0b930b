#include "rollout/footprint.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <variant>

#include "engine/passes.hpp"
#include "ops/matmul.hpp"
#include "ops/trace.hpp"
#include "tensor/arena.hpp"

namespace ftune {
namespace {

// Of one token's keys in a block, as [kv_heads, head_size]; zeros if it has no attention.
std::array<std::int64_t, 2> key_shape(const BlockDescription& block) {
  const auto* attention = std::get_if<AttentionDescription>(&block);
  if (attention == nullptr) return {};
  const std::int64_t head_size = 2 * std::ssize(attention->frequencies);
  return {attention->in.parts.back().outputs / head_size, head_size};
}

std::int64_t remembered_by(const BlockDescription& block) {
  const auto* mamba = std::get_if<MambaDescription>(&block);
  return mamba != nullptr ? mamba->shape.remembered() : 0;
}

std::int64_t bytes_of_memories(const BlockDescription& block, std::int64_t sequences) {
  return round_up((kSpareSlots + sequences) * remembered_by(block) * std::int64_t{sizeof(float)},
                  512);
}

// Rows are padded, because a vocabulary can have any size.
std::int64_t product_stride(const Model& model) {
  return round_up(model.description.vocabulary, ops::row_alignment(model.head.weight.options()));
}

// Cuts `bytes` off the front of `memory`.
Tensor take(Tensor& memory, std::int64_t bytes) {
  return std::exchange(memory, memory.slice(0, bytes)).narrow(0, 0, bytes);
}

}  // namespace

std::vector<ops::Pages> pages_in(std::vector<Tensor> memory, const Model& model,
                                 std::int64_t pages) {
  const std::int64_t slots = pages * kernels::kPageTokens;
  std::vector<ops::Pages> by_block;
  for (const BlockDescription& block : model.description.blocks) {
    const std::array<std::int64_t, 2> shape = key_shape(block);
    const auto next = [&] {
      return take(memory[model.site_of_block(std::ssize(by_block))],
                  slots * shape[0] * shape[1] * model.head.weight.element_size())
          .view(model.head.weight.scalar_type())
          .view({slots, shape[0], shape[1]});
    };
    by_block.push_back(shape[0] > 0 ? ops::Pages{next(), next()} : ops::Pages());
  }
  return by_block;
}

std::vector<Tensor> memories_in(std::vector<Tensor> memory, const Model& model,
                                std::int64_t sequences) {
  const std::int64_t slots = kSpareSlots + sequences;
  std::vector<Tensor> by_block;
  for (const BlockDescription& block : model.description.blocks) {
    const std::int64_t bytes = bytes_of_memories(block, sequences);
    const Tensor part = take(memory[model.site_of_block(std::ssize(by_block))], bytes);
    by_block.push_back(
        bytes > 0
            ? part.view(at::kFloat).narrow(0, 0, slots * remembered_by(block)).view({slots, -1})
            : Tensor());
  }
  return by_block;
}

Tensor products_in(const Tensor& memory, const Model& model, std::int64_t rows) {
  return memory.narrow(0, 0, rows * product_stride(model) * model.head.weight.element_size())
      .view(model.head.weight.scalar_type())
      .view({rows, -1})
      .narrow(1, 0, model.description.vocabulary);
}

Footprint::Footprint(const Model& outline, const RolloutShape& shape)
    : sites(outline.sites().size()),
      table_width(pages_for(shape.longest_prompt - 1) + pages_for(shape.longest_completion)),
      least_pages(kSparePages + table_width) {
  // One prompt more than full groups need lets a group start while others are ending.
  const std::int64_t groups = round_up(shape.most_sequences, shape.group) / shape.group;
  ample_pages = kSparePages + shape.most_sequences * pages_for(shape.longest_completion) +
                std::min(groups + 1, shape.most_sequences) * pages_for(shape.longest_prompt - 1);

  const Tensor& weight = outline.head.weight;
  sites.front().product_bytes =
      shape.most_sequences * product_stride(outline) * weight.element_size();
  for (std::int64_t index = 0; const BlockDescription& block : outline.description.blocks) {
    Share& site = sites[outline.site_of_block(index++)];
    const auto [kv_heads, head_size] = key_shape(block);
    site.page_bytes += 2 * kernels::kPageTokens * kv_heads * head_size * weight.element_size();
    site.memory_bytes += bytes_of_memories(block, shape.most_sequences);
  }

  const std::vector<Tensor> memory(sites.size(), weight.new_empty({bytes(1)}, at::kByte));
  const std::vector<ops::Pages> pages = pages_in(memory, outline, 1);
  const std::vector<Tensor> memories = memories_in(memory, outline, shape.most_sequences);
  const auto record = [&](std::int64_t rows, bool decoding) {
    const Example blank{std::vector<std::int32_t>(rows), std::vector<std::uint8_t>(rows)};
    const Batch batch = pack({&blank, 1}, at::kMeta);
    const Cache cache{pages,
                      {batch.ids.new_empty({rows, table_width}), batch.ids},
                      decoding,
                      memories,
                      batch.ids};
    return lay_out(record_scratch([&] {
      if (decoding) {
        passes::next_products(outline, batch, cache, products_in(memory.front(), outline, rows));
      } else {
        LayerLoop(outline, batch, kPrefillTile).infer(&cache);
      }
    }));
  };
  prefill_reference_bytes = ops::most_reference_bytes(
      [&] { prefill = record(shape.longest_prompt, /*decoding=*/false); });
  step_reference_bytes =
      ops::most_reference_bytes([&] { step = record(shape.most_sequences, /*decoding=*/true); });
  for (std::int64_t site = 0; site < std::ssize(sites); ++site)
    sites[site].scratch_bytes = std::max(prefill.size(site), step.size(site));
}

std::vector<std::int64_t> Footprint::shares(std::int64_t pages) const {
  std::vector<std::int64_t> each(sites.size());
  std::ranges::transform(sites, each.begin(), [&](const Share& site) { return site.bytes(pages); });
  return each;
}

std::int64_t Footprint::bytes(std::int64_t pages) const {
  const std::vector<std::int64_t> each = shares(pages);
  return std::reduce(each.begin(), each.end());
}

std::int64_t Footprint::pages_within(const std::vector<std::int64_t>& rooms) const {
  std::int64_t pages = ample_pages;
  for (std::size_t site = 0; site < sites.size(); ++site) {
    if (sites[site].page_bytes == 0) continue;
    pages = std::min(pages, (rooms[site] - sites[site].bytes(0)) / sites[site].page_bytes);
  }
  return std::max(pages, least_pages);
}

std::int64_t Footprint::pages_in_all(std::int64_t room) const {
  const std::int64_t page = bytes(1) - bytes(0);
  return page > 0 ? std::clamp((room - bytes(0)) / page, least_pages, ample_pages) : ample_pages;
}

std::vector<Tensor> Footprint::for_memories(at::TensorList memory) const {
  std::vector<Tensor> rest = memory.vec();
  for (std::size_t site = 0; site < sites.size(); ++site)
    take(rest[site], sites[site].scratch_bytes + sites[site].product_bytes);
  return rest;
}

std::vector<Tensor> Footprint::for_pages(at::TensorList memory) const {
  std::vector<Tensor> rest = memory.vec();
  for (std::size_t site = 0; site < sites.size(); ++site) take(rest[site], sites[site].bytes(0));
  return rest;
}

}  // namespace ftune
