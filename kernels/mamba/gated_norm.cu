// The gate, and an RMSNorm for each group of heads.
//
//   forward:   v = y·SiLU(z),  r = (mean(v²) + ε)^-½,  o = v·r·w
//   backward:  g = do·w,  dv = r·(g − v·r²·mean(g·v)),  dy = dv·SiLU(z),  dz = dv·y·SiLU′(z)
//
// A thread block takes a group of one token, and keeps it in registers: memory bandwidth is the
// bound. For dw, a thread block takes every n-th token and writes its own partial sums.
#include <algorithm>

#include "kernels/mamba/elements.cuh"

namespace ftune::kernels::scan {
namespace {

// A thread's place in a row.
struct Place {
  int column = -1;  // Of `scanned`, if it has one,
  int output = -1;  // and of the output, unless that is padding.

  __device__ Place(const MambaSizes& sizes, int group, int width) {
    const int padded_group = sizes.group_slices() * kSlice;
    if (width * threadIdx.x >= padded_group) return;
    column = group * padded_group + width * threadIdx.x;
    output = sizes.channel_in(column);
  }
};

template <typename T, int kWidth>
struct Gated {
  Few<T, kWidth> y, z, w;

  __device__ Gated(const Mamba& job, int64_t row, Place place) {
    if (place.output < 0) return;
    y = Few<T, kWidth>::load(job.scanned, row, place.column);
    z = Few<T, kWidth>::load(job.input, row, place.output);
    w = Few<T, kWidth>::load({const_cast<void*>(job.weights.norm)}, 0, place.output);
  }

  __device__ float operator[](int i) const { return y[i] * silu(z[i]); }
};

// The mean of `function(i)` over the group.
template <int kWidth, typename Function>
__device__ float mean(const MambaSizes& sizes, Function function) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sum += function(i);
  return __fdividef(block_sum(sum) * static_cast<float>(sizes.groups),
                    static_cast<float>(sizes.outputs()));
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kWidestMambaGroup) gated_norm_kernel(const Mamba job) {
  const Place place(job.sizes, blockIdx.x, kWidth);
  for (int64_t row = blockIdx.y; row < job.input.rows; row += gridDim.y) {
    const Gated<T, kWidth> v(job, row, place);
    const float r =
        rsqrtf(mean<kWidth>(job.sizes, [&](int i) { return v[i] * v[i]; }) + job.epsilon);
    if (place.output < 0) continue;
    Few<T, kWidth>::store(job.output, row, place.output, [&](int i) { return v[i] * r * v.w[i]; });
  }
}

template <typename T, int kWidth, bool kTrained>
__global__ void __launch_bounds__(kWidestMambaGroup)
    gated_norm_backward_kernel(const MambaBackward job) {
  using Some = Few<T, kWidth>;
  const Place place(job.sizes, blockIdx.x, kWidth);
  float dw[kWidth] = {};

  for (int row = blockIdx.y; row < job.input.rows; row += gridDim.y) {
    const Some gradient =
        place.output >= 0 ? Some::load(job.output_gradient, row, place.output) : Some();
    const Gated<T, kWidth> gated(job, row, place);
    float v[kWidth], g[kWidth], along_y[kWidth], along_z[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      v[i] = gated[i];
      g[i] = gradient[i] * gated.w[i];
      along_y[i] = silu(gated.z[i]);
      along_z[i] = gated.y[i] * silu_derivative(gated.z[i]);
    }
    const float r =
        rsqrtf(mean<kWidth>(job.sizes, [&](int i) { return v[i] * v[i]; }) + job.epsilon);
    if (place.output >= 0 && job.output.data != nullptr)
      Some::store(job.output, row, place.output, [&](int i) { return v[i] * r * gated.w[i]; });
    if constexpr (kTrained) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) dw[i] += gradient[i] * v[i] * r;
    }

    const float along_v = mean<kWidth>(job.sizes, [&](int i) { return g[i] * v[i]; }) * r * r;
    const auto dv = [&](int i) { return r * (g[i] - v[i] * along_v); };
    if (place.column >= 0)
      Some::store(job.scanned, row, place.column, [&](int i) { return dv(i) * along_y[i]; });
    if (place.output >= 0)
      Some::store(job.gate_gradient, row, place.output, [&](int i) { return dv(i) * along_z[i]; });
  }

  if constexpr (kTrained) {
    if (place.output < 0) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      job.partials.norm[int64_t{blockIdx.y} * job.sizes.outputs() + place.output + i] = dw[i];
  }
}

int threads_for(const MambaSizes& sizes, int width) {
  return static_cast<int>(divide_up(sizes.group_slices() * kSlice / width, kWarp) * kWarp);
}

// A few tokens for each thread block, which then pay together for finding its threads' places.
dim3 blocks_for(const Mamba& job) {
  constexpr int64_t kEnoughToFillAGpu = 2048;
  return dim3(job.sizes.groups, std::min(job.input.rows, kEnoughToFillAGpu));
}

}  // namespace

void gated_norm(const Mamba& job, Stream stream) {
  launch_by_width<kPack>("mamba's norm", job, [&]<typename T, int kWidth> {
    gated_norm_kernel<T, kWidth>
        <<<blocks_for(job), threads_for(job.sizes, kWidth), 0, stream>>>(job);
  });
}

void gated_norm_backward(const MambaBackward& job, Stream stream) {
  launch_by_width<kPack>("mamba's norm", job, [&]<typename T, int kWidth> {
    const int threads = threads_for(job.sizes, kWidth);
    if (job.partials.norm != nullptr) {
      const dim3 blocks(job.sizes.groups, job.partial_rows);
      gated_norm_backward_kernel<T, kWidth, true><<<blocks, threads, 0, stream>>>(job);
    } else {
      gated_norm_backward_kernel<T, kWidth, false><<<blocks_for(job), threads, 0, stream>>>(job);
    }
  });
}

}  // namespace ftune::kernels::scan
