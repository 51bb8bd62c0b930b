// The gated delta rule, a chunk at a time. For one value head, let γᵢ be the sum of log α over a
// chunk's tokens up to i, γ that over all of them, Dᵢⱼ = exp(γᵢ − γⱼ), and S the state before the
// chunk. Token i adds kᵢ·uᵢᵀ to the state, and uᵢ depends on the earlier tokens' u, so the chunk's
// updates solve a triangular system. With tokens as rows, and vectors scaling rows:
//
//   A = β·D∘(K·Kᵀ) below the diagonal     T = (I + A)⁻¹     P = D∘(Q·Kᵀ) up to the diagonal
//
//   U = T·β·(V − exp(γᵢ)·K·S)
//   O = exp(γᵢ)·Q·S + P·U
//   the next S = exp(γ)·S + Kᵀ·exp(γ − γᵢ)·U
//
// T and P need no state, so chunks.cu makes them for all chunks at once. scan.cuh takes the other
// three lines from chunk to chunk, and their gradients back. With the states stored, chunks are
// independent again for gradients.cuh. The backward pass works in place: O becomes dO, and Q, K and
// V their gradients.
#include "kernels/delta_net/layout.cuh"
#include "kernels/recurrent/convolution.cuh"

namespace ftune::kernels {
namespace scan::delta {

static_assert(convolution::kChannelsEach * kWarp == kHead && convolution::kThreads == kHead);

void convolve(const DeltaNet& job, Stream stream) {
  launch_in_16_bits(
      job, [&]<typename T> { convolution::start<T, convolution::kChannelsEach>(job, stream); });
}

void convolve_backward(const DeltaNetBackward& job, Stream stream) {
  launch_in_16_bits(job, [&]<typename T> {
    convolution::start_backward<T, convolution::kChannelsEach>(job, stream);
  });
}

}  // namespace scan::delta

void delta_net(const DeltaNet& job, int capability, Stream stream) {
  using namespace scan::delta;
  convolve(job, stream);
  prepare_chunks(job, capability, stream);
  scan_forward(job, capability, stream);
  gated_norm(job, stream);
}

void delta_net_step(const DeltaNet& job, Stream stream) {
  scan::delta::advance(job, stream);
  scan::delta::gated_norm(job, stream);
}

void delta_net_backward(const DeltaNetBackward& job, int capability, Stream stream) {
  using namespace scan::delta;
  if (!job.has_forward) {
    convolve(job, stream);
    prepare_chunks(job, capability, stream);
    scan_forward(job, capability, stream);
  }
  gated_norm_backward(job, stream);
  scan_backward(job, capability, stream);
  find_gradients(job, capability, stream);
  convolve_backward(job, stream);
}

}  // namespace ftune::kernels
