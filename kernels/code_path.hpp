#pragma once

#include <cstdint>

namespace ftune::kernels {

// Which of an op's implementations ran.
enum class CodePath : std::uint8_t {
  reference,
  kernel,             // The one for every card.
  hopper,             // On wgmma and TMA.
  few_rows,           // For a product that is bound by reading its weights.
  libtorch,           // LibTorch's own fused op.
  separate_products,  // cuBLAS's, in place of a fused kernel.
};

// Whatever starts another kernel than the one for every card says so here, for ops/trace.hpp.
inline thread_local CodePath path_taken = CodePath::kernel;

}  // namespace ftune::kernels
