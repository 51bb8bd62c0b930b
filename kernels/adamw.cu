// AdamW over all trained tensors at once.
//
//   g ← g·factor,   m ← β₁m + (1−β₁)g,   v ← β₂v + (1−β₂)g²
//   p ← p·(1 − rate·decay) − rate·m̂ / (√v̂ + ε)
//
// The step uses m and v before they are rounded: to bf16 stochastically, or to 8 bits. With 8 bits
// the decay comes last, as in bitsandbytes.
//
// A thread block takes a chunk, a warp the 256 elements that share a scale, and a thread a pack.
// The bound is the bandwidth of memory, or of the bus for state on the host: each byte of state is
// read and written once.
#include <type_traits>

#include "kernels/adamw.hpp"
#include "kernels/code_book.cuh"
#include "kernels/code_lookup.hpp"
#include "kernels/trained_tensors.cuh"

namespace ftune::kernels {
namespace {

static_assert(kDynamicBlock == kWarp * kPack && kChunk % kDynamicBlock == 0);

using Bf16 = std::uint16_t;
using Code = std::uint8_t;

constexpr auto kSignedLookup = CodeLookup<true>::of(kSignedBook);
constexpr auto kUnsignedLookup = CodeLookup<false>::of(kUnsignedBook);
__device__ const CodeLookup<true> kMeanBook = kSignedLookup;
__device__ const CodeLookup<false> kSquareBook = kUnsignedLookup;

__global__ void count_kernel(const AdamW job) { *job.updates += *job.applied != 0 ? 1 : 0; }

struct Rule {
  __device__ static Rule of(const AdamW& job, bool decays) {
    const AdamWSettings& s = job.settings;
    const auto step = static_cast<double>(*job.updates + 1);
    return {.gradient_factor = static_cast<float>(*job.gradient_factor),
            .keep = static_cast<float>(decays ? 1 - s.rate * s.weight_decay : 1),
            .mean_keep = static_cast<float>(s.beta1),
            .mean_share = static_cast<float>(1 - s.beta1),
            .square_keep = static_cast<float>(s.beta2),
            .square_share = static_cast<float>(1 - s.beta2),
            .step_size = static_cast<float>(s.rate / (1 - pow(s.beta1, step))),
            .root_correction = static_cast<float>(rsqrt(1 - pow(s.beta2, step))),
            .epsilon = static_cast<float>(s.epsilon)};
  }

  template <bool kDecaysLast>
  __device__ void apply(float gradient, float& master, float& m, float& v) const {
    const float g = gradient * gradient_factor;
    // Not fused, so that the moments round to the same codes as on the CPU.
    m = __fmul_rn(m, mean_keep) + __fmul_rn(g, mean_share);
    v = __fmul_rn(v, square_keep) + __fmul_rn(g * square_share, g);
    const float move = step_size * (m / (sqrtf(v) * root_correction + epsilon));
    master = kDecaysLast ? (master - move) * keep : master * keep - move;
  }

  float gradient_factor, keep, mean_keep, mean_share, square_keep, square_share, step_size,
      root_correction, epsilon;
};

// What a thread block's threads share. The moments' keys are those of this update.
struct Shared {
  TrainedTensor tensor;
  Moments moments;
  Rule rule;
  CodeLookup<true> mean_book;
  CodeLookup<false> square_book;
};

template <typename Book>
__device__ void share_book(Book& copy, const Book& book) {
  for (unsigned i = threadIdx.x; i < sizeof(Book) / sizeof(uint4); i += kChunkThreads)
    reinterpret_cast<uint4*>(&copy)[i] = reinterpret_cast<const uint4*>(&book)[i];
}

// One thread works the rule out, since that takes two powers in double precision.
__device__ const Shared& share(const AdamW& job, const Chunk& chunk) {
  __shared__ __align__(16) char memory[sizeof(Shared)];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (job.moments[chunk.tensor].storage == MomentStorage::eight_bits) {
    share_book(shared.mean_book, kMeanBook);
    share_book(shared.square_book, kSquareBook);
  }
  if (threadIdx.x == 0) {
    shared.tensor = job.all.tensors[chunk.tensor];
    shared.moments = job.moments[chunk.tensor];
    shared.moments.mean.key = random_bits(shared.moments.mean.key, *job.updates);
    shared.moments.square.key = random_bits(shared.moments.square.key, *job.updates);
    shared.rule = Rule::of(job, shared.tensor.decays);
  }
  __syncthreads();
  return shared;
}

template <typename T>
__device__ StoredPack<T> nearest(const Pack& pack) {
  StoredPack<T> stored;
#pragma unroll
  for (int i = 0; i < kPack; ++i) stored.values[i] = static_cast<T>(pack[i]);
  return stored;
}

// The bits of the nearest numbers of a 16-bit type.
__device__ StoredPack<std::uint16_t> nearest_bits(const Pack& pack, Type type) {
  StoredPack<std::uint16_t> stored;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    stored.values[i] = type == Type::bf16 ? __bfloat16_as_ushort(__float2bfloat16_rn(pack[i]))
                                          : __half_as_ushort(__float2half_rn(pack[i]));
  }
  return stored;
}

__device__ bool is_finite_in(Type type, float number) {
  if (type == Type::bf16) return isfinite(__bfloat162float(__float2bfloat16_rn(number)));
  return isfinite(type == Type::fp16 ? __half2float(__float2half_rn(number)) : number);
}

__device__ int64_t gap_of(const Matrix& value) { return value.stride - value.columns; }

// Each part of a pack's state is read by its constructor and decoded later, so that all loads are
// under way together.
struct WholeMaster {
  __device__ WholeMaster(const TrainedTensor& tensor, const OwnPack& own)
      : stored(own.read<float>(tensor.master)) {}

  __device__ Pack numbers() const { return widened(stored); }

  __device__ static void write(const TrainedTensor& tensor, const OwnPack& own, const Pack& pack) {
    const Matrix& value = tensor.value;
    own.write(tensor.master, nearest<float>(pack));
    if (value.type != Type::fp32) {
      own.write(value.data, nearest_bits(pack, value.type), gap_of(value));
    } else if (value.data != tensor.master) {
      own.write(value.data, nearest<float>(pack), gap_of(value));
    }
  }

  StoredPack<float> stored;
};

struct SplitMaster {
  __device__ SplitMaster(const TrainedTensor& tensor, const OwnPack& own)
      : values(own.read<Bf16>(tensor.value.data, gap_of(tensor.value))),
        remainders(own.read<std::int16_t>(tensor.master)) {}

  __device__ Pack numbers() const {
    return make_pack([&](int i) { return master_of(values.values[i], remainders.values[i]); });
  }

  __device__ static void write(const TrainedTensor& tensor, const OwnPack& own, const Pack& pack) {
    const StoredPack<Bf16> high = nearest_bits(pack, Type::bf16);
    StoredPack<std::int16_t> low;
#pragma unroll
    for (int i = 0; i < kPack; ++i) low.values[i] = remainder_of(pack[i], high.values[i]);
    own.write(tensor.value.data, high, gap_of(tensor.value));
    own.write(tensor.master, low);
  }

  StoredPack<Bf16> values;
  StoredPack<std::int16_t> remainders;
};

// `E` is float, Bf16 or Code.
template <typename E>
struct HeldMoment {
  static constexpr bool kIsCoded = std::is_same_v<E, Code>;

  __device__ HeldMoment(const Moment& moment, const OwnPack& own)
      : stored(own.read<E>(moment.values)),
        scale(kIsCoded && own.count > 0 ? moment.scales[own.first / kDynamicBlock] : 0) {}

  template <typename Book>
  __device__ Pack numbers(const Book& book, const OwnPack& own) const {
    if constexpr (kIsCoded) {
      return make_pack(
          [&](int i) { return i < own.count ? book.values[stored.values[i]] * scale : 0.0F; });
    } else {
      return widened(stored);
    }
  }

  // All lanes of a warp call it together. `offset` is that of the tensor in its whole.
  template <typename Book>
  __device__ static void write(const Moment& moment, const Book& book, const OwnPack& own,
                               int64_t offset, const Pack& pack) {
    if constexpr (kIsCoded) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kPack; ++i) largest = fmaxf(largest, fabsf(pack[i]));
      largest = warp_largest(largest);  // By then, every lane has read the old scale.
      if (threadIdx.x % kWarp == 0) moment.scales[own.first / kDynamicBlock] = largest;
      const float inverse = inverse_scale(largest);
      StoredPack<Code> codes;
#pragma unroll
      for (int i = 0; i < kPack; ++i) codes.values[i] = book.code_of(pack[i] * inverse);
      own.write(moment.values, codes);
    } else if constexpr (std::is_same_v<E, Bf16>) {
      own.write(moment.values, round_pack(pack, moment.key, offset + own.first));
    } else {
      own.write(moment.values, nearest<float>(pack));
    }
  }

  StoredPack<E> stored;
  float scale;
};

template <typename Gradient, typename Master, typename Held>
struct State {
  // One branch for all the loads, since the end of a branch waits for those in it.
  __device__ static State of(const Shared& shared, const OwnPack& own) {
    return own.is_whole ? read(shared, {own.first, own.columns, kPack, true})
                        : read(shared, {own.first, own.columns, own.count, false});
  }

  __device__ __forceinline__ static State read(const Shared& shared, const OwnPack& own) {
    return {own.read<Gradient>(shared.tensor.gradient), Master(shared.tensor, own),
            Held(shared.moments.mean, own), Held(shared.moments.square, own)};
  }

  StoredPack<Gradient> gradient;
  Master master;
  Held mean;
  Held square;
};

// A rehearsal writes nothing but its `refusal`, which is otherwise null.
template <typename Gradient, typename Master, typename Held>
__device__ void update_chunk(const Shared& shared, const Chunk& chunk, double* refusal) {
  const TrainedTensor& tensor = shared.tensor;
  const Moments& moments = shared.moments;
  for_own_packs(chunk, tensor, [&](const OwnPack& own) {
    const auto old = State<Gradient, Master, Held>::of(shared, own);
    const Pack gradient = widened(old.gradient);
    Pack master = old.master.numbers();
    Pack mean = old.mean.numbers(shared.mean_book, own);
    Pack square = old.square.numbers(shared.square_book, own);
    const Rule rule = shared.rule;
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      rule.apply<Held::kIsCoded>(gradient[i], master[i], mean[i], square[i]);

    if (refusal != nullptr) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < own.count && !(is_finite_in(tensor.value.type, master[i]) && isfinite(square[i])))
          *refusal = 0;
      }
      return;
    }
    own.write(tensor.gradient, StoredPack<Gradient>{});
    Master::write(tensor, own, master);
    Held::write(moments.mean, shared.mean_book, own, moments.offset, mean);
    Held::write(moments.square, shared.square_book, own, moments.offset, square);
  });
}

template <typename Gradient, typename Master>
__device__ void with_moments(const Shared& shared, const Chunk& chunk, double* refusal) {
  if (shared.moments.storage == MomentStorage::eight_bits) {
    update_chunk<Gradient, Master, HeldMoment<Code>>(shared, chunk, refusal);
  } else if (shared.moments.storage == MomentStorage::bf16) {
    update_chunk<Gradient, Master, HeldMoment<Bf16>>(shared, chunk, refusal);
  } else {
    update_chunk<Gradient, Master, HeldMoment<float>>(shared, chunk, refusal);
  }
}

template <typename Gradient>
__device__ void with_gradient(const AdamW& job, const Shared& shared, const Chunk& chunk,
                              bool rehearses) {
  double* const refusal = rehearses ? job.applied : nullptr;
  if (!rehearses && *job.applied == 0) {
    for_own_packs(chunk, shared.tensor, [&](const OwnPack& own) {
      own.write(shared.tensor.gradient, StoredPack<Gradient>{});
    });
  } else if (shared.tensor.is_split) {
    with_moments<Gradient, SplitMaster>(shared, chunk, refusal);
  } else {
    with_moments<Gradient, WholeMaster>(shared, chunk, refusal);
  }
}

// Three thread blocks to a multiprocessor leave the loops just enough registers.
__global__ void __launch_bounds__(kChunkThreads, 3) adamw_kernel(const AdamW job, bool rehearses) {
  const Chunk chunk = job.all.chunks[blockIdx.x];
  const Shared& shared = share(job, chunk);
  if (shared.tensor.additions == nullptr)
    return with_gradient<float>(job, shared, chunk, rehearses);
  if (!rehearses && chunk.first == 0 && threadIdx.x == 0) *shared.tensor.additions = 0;
  with_gradient<Bf16>(job, shared, chunk, rehearses);
}

}  // namespace

void adamw_rehearse(const AdamW& job, Stream stream) {
  adamw_kernel<<<job.all.chunk_count, kChunkThreads, 0, stream>>>(job, /*rehearses=*/true);
  check_launch("adamw");
}

void adamw_apply(const AdamW& job, Stream stream) {
  adamw_kernel<<<job.all.chunk_count, kChunkThreads, 0, stream>>>(job, /*rehearses=*/false);
  count_kernel<<<1, 1, 0, stream>>>(job);
  check_launch("adamw");
}

}  // namespace ftune::kernels
