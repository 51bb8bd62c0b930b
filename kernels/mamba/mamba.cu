// The scan (SSD), a chunk at a time. For one head, let cᵢ be the sum of −Δ · e^a_log over a chunk's
// tokens up to i, c that over all of them, and S the state before the chunk:
//
//   yᵢ = Σ over j ≤ i of exp(cᵢ − cⱼ)·Δⱼ·(Cᵢ·Bⱼ)·xⱼ  +  exp(cᵢ)·S·Cᵢ  +  skip·xᵢ
//   the next S = exp(c)·S + Σ over j of exp(c − cⱼ)·Δⱼ·xⱼ·Bⱼᵀ
//
// Only the second line goes from chunk to chunk, and the state's gradient likewise backwards. With
// those stored, chunks are independent, so one thread block can take all heads of a group and sum
// the gradients of their B and C in registers. Only the weights' gradients cross thread blocks.
#include "kernels/mamba/stages.hpp"

namespace ftune::kernels {

void mamba(const Mamba& job, int capability, Stream stream) {
  scan::convolve(job, stream);
  scan::find_steps(job, stream);
  scan::carry_states(job, scan::Direction::forward, capability, stream);
  scan::find_outputs(job, capability, stream);
  scan::gated_norm(job, stream);
}

void mamba_step(const Mamba& job, Stream stream) {
  scan::advance(job, stream);
  scan::gated_norm(job, stream);
}

void mamba_backward(const MambaBackward& job, int capability, Stream stream) {
  using enum scan::Direction;
  scan::convolve(job, stream);
  scan::find_steps(job, stream);
  if (!job.has_scanned) {
    scan::carry_states(job, forward, capability, stream);
    scan::find_outputs(job, capability, stream);
  }
  scan::gated_norm_backward(job, stream);
  scan::carry_states(job, job.has_scanned ? both : backward, capability, stream);
  scan::find_gradients(job, capability, stream);
  scan::steps_backward(job, stream);
  scan::convolve_backward(job, stream);
}

}  // namespace ftune::kernels
