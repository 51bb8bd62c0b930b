// FlashAttention-3-style attention by wgmma and TMA, for heads of 64, 128 and 256 on Hopper.
// softmax.cuh has the mathematics, and hopper_block.cuh the layout of a thread block.
//
// Each warpgroup has 64 rows of a piece, and all groups read the same step's tiles. Products run in
// the background, so each loop is ordered to have one under way while it exponentiates.
#include "kernels/attention/hopper_backward.cuh"
#include "kernels/attention/hopper_forward.cuh"
#include "kernels/attention/paths.hpp"

namespace ftune::kernels {
namespace {

template <bool kLooksAhead, typename T, typename Body>
void with_size(const Attention& job, Body body) {
  if (job.head_size <= 64) return body.template operator()<T, 64, kLooksAhead>();
  if (job.head_size <= 128) return body.template operator()<T, 128, kLooksAhead>();
  body.template operator()<T, kWidest, kLooksAhead>();
}

// Calls `body<T, kSize, kLooksAhead>()` with those of `job`.
template <typename Body>
void with_shape(const Attention& job, Body body) {
  const auto with_type = [&]<typename T>(T /*type*/) {
    if (job.looks_ahead()) return with_size<true, T>(job, body);
    with_size<false, T>(job, body);
  };
  if (job.queries.type == Type::bf16) return with_type(__nv_bfloat16());
  with_type(__half());
}

}  // namespace

void hopper_attention(const Attention& job, Stream stream) {
  with_shape(job, [&]<typename T, int kSize, bool kAhead> {
    using Pass = Forward<T, kSize, kAhead>;
    const int64_t tiles = make_schedule(job, Side::queries, Pass::kRows, stream);
    if constexpr (kAhead && kSize < kWidest) {
      if (!job.causal && job.window == kWidestWindow)
        return start_blocks<UnmaskedForward<T, kSize>>(job, tiles, stream);
    }
    start_blocks<Pass>(job, tiles, stream);
  });
}

void hopper_attention(const AttentionBackward& job, Stream stream) {
  const int64_t tiles = make_schedule(job, Side::queries, kBackwardRows, stream);
  with_shape(job, [&]<typename T, int kSize, bool kAhead> {
    start_blocks<QueryGradient<T, kSize, kAhead>>(job, tiles, stream);
    using Pass = KeyGradient<T, kSize, kAhead>;
    const int64_t key_tiles = Pass::kRows == kBackwardRows
                                  ? turn_to_keys(job, tiles, kBackwardRows, stream)
                                  : make_schedule(job, Side::keys, Pass::kRows, stream);
    start_blocks<Pass>(job, key_tiles, stream);
  });
}

}  // namespace ftune::kernels
