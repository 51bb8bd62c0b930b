// y = scale · (x·Wᵀ + u·Bᵀ + bias), where u = s·x·Aᵀ, for few rows.
//
// Reading the weights is the bound, and a layer has too few outputs to keep every SM busy with
// whole tiles. So the steps of x·Wᵀ and x·Aᵀ are dealt out evenly (Stream-K), and hopper.cu or
// portable.cu leaves partial sums in fp32. finish.cu adds those in a fixed order, and then the
// rest. The rows of a mixture of experts come in runs, and an expert that has none is never read.
#include "kernels/code_path.hpp"
#include "kernels/skinny/work.cuh"

namespace ftune::kernels {
namespace skinny {
namespace {

// One warp cuts the runs into chunks.
__global__ void __launch_bounds__(kWarp)
    list_chunks_kernel(const int64_t* ends, int runs, int chunk_rows, Chunk* list) {
  admit_next_kernel();
  await_earlier_kernels();
  int listed = 0;
  for (int skipped = 0; skipped < runs; skipped += kWarp) {
    const int run = skipped + lane_index();
    const auto start_of = [&](int index) {
      return index == 0 ? 0 : static_cast<int>(ends[min(index, runs) - 1]);
    };
    const int first = start_of(run);
    const int rows = start_of(run + 1) - first;
    const int own = ceiling(rows, chunk_rows);
    int so_far = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, so_far, distance);
      if (lane_index() >= distance) so_far += earlier;
    }
    for (int i = 0; i < own; ++i) {
      list[1 + listed + so_far - own + i] = {run, first + i * chunk_rows,
                                             min(chunk_rows, rows - i * chunk_rows)};
    }
    listed += __shfl_sync(kAllLanes, so_far, kWarp - 1);
  }
  if (lane_index() == 0) list->rows = listed;
}

Work work_of(const SkinnyMatmul& job) {
  const SkinnyTiling tiling(job);
  const Matrices values{job.input.data, job.input.stride * 2};
  const Matrices codes{job.codes.codes, job.codes.stride};
  Work work{.base = {.input = job.format == WeightFormat::fp8 ? codes : values,
                     .weights = job.weights,
                     .packed = job.packed,
                     .tiles = tiling.weight_tiles,
                     .steps = ceiling(job.inputs, step_columns(job.format))},
            .adapter = {.input = values,
                        .weights = job.a,
                        .parts = 1,
                        .outputs = {job.ranks},
                        .tiles = tiling.adapter_tiles,
                        .steps = ceiling(job.inputs, step_columns(WeightFormat::dense))},
            .rows = job.rows,
            .inputs = job.inputs,
            .chunk_rows = tiling.chunk_rows,
            .list = job.runs > 0 ? static_cast<Chunk*>(job.workspace) : nullptr};
  for (const SkinnyPart& part : job.parts) {
    if (part.outputs > 0) work.base.outputs[work.base.parts++] = part.outputs;
  }
  return work;
}

}  // namespace

// By the time that their steps take.
unsigned deal(const SkinnyMatmul& job, Work& work, int each_sm) {
  constexpr int kFewestSteps = 4;  // That are worth a thread block.
  const SkinnyTiling tiling(job);
  const int blocks =
      std::min(each_sm * card_attribute(cudaDevAttrMultiProcessorCount), SkinnyTiling::kMostBlocks);
  const auto steps_of = [&](const Term& term) {
    return int64_t{tiling.most_chunks} * term.tiles * term.steps;
  };
  const auto take = [&](Term& term, int64_t most) {
    term.blocks = static_cast<int>(std::min(most, divide_up(steps_of(term), kFewestSteps)));
  };
  const int unpacking = job.format != WeightFormat::four_bit ? 1 : work.chunk_rows <= 32 ? 3 : 2;
  const int64_t cost = steps_of(work.adapter) + unpacking * steps_of(work.base);
  take(work.adapter,
       std::min<int64_t>(divide_up(blocks * steps_of(work.adapter), cost), blocks - 1));
  take(work.base, blocks - work.adapter.blocks);

  const int64_t results = tiling.most_chunks * work.base.tiles + work.base.blocks;
  char* const partials = static_cast<char*>(job.workspace) + tiling.list_bytes();
  work.base.partials = reinterpret_cast<float4*>(partials);
  work.adapter.partials = reinterpret_cast<float4*>(partials + results * tiling.tile_bytes());
  return work.adapter.blocks + work.base.blocks;
}

}  // namespace skinny

void skinny_matmul(const SkinnyMatmul& job, int capability, Stream stream) {
  skinny::Work work = skinny::work_of(job);
  if (work.list != nullptr) {
    start_overlapping(skinny::list_chunks_kernel, {1, kWarp}, stream, job.ends, job.runs,
                      work.chunk_rows, work.list);
  }
  if (capability == 90 && (job.packed == nullptr || job.has_one_table)) {
    skinny::multiply_on_hopper(job, work, stream);
    path_taken = CodePath::hopper;
  } else {
    skinny::multiply(job, work, capability, stream);
  }
  skinny::finish(job, work, capability, stream);
  check_launch("skinny_matmul");
}

}  // namespace ftune::kernels
