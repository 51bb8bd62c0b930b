// The stages of Mamba, in the order in which they first run. Each has a file.
#pragma once

#include "kernels/mamba.hpp"

namespace ftune::kernels::scan {

enum class Direction { forward, backward, both };

void convolve(const Mamba& job, Stream stream);
void find_steps(const Mamba& job, Stream stream);
void carry_states(const Mamba& job, Direction direction, int capability, Stream stream);
void find_outputs(const Mamba& job, int capability, Stream stream);
void gated_norm(const Mamba& job, Stream stream);

void gated_norm_backward(const MambaBackward& job, Stream stream);
void find_gradients(const MambaBackward& job, int capability, Stream stream);
void steps_backward(const MambaBackward& job, Stream stream);
void convolve_backward(const MambaBackward& job, Stream stream);

// For decoding: all that comes before the norm.
void advance(const Mamba& job, Stream stream);

}  // namespace ftune::kernels::scan
