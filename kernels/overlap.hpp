#pragma once

namespace ftune::kernels {

inline constexpr int kOverlapCapability = 90;

// While this is set, the kernels of a decoding step may start before the one ahead of them has
// ended; see overlap.cuh. Whoever sets it promises that no kernel meanwhile writes the model's
// parameters, the rows' positions or the page table.
inline thread_local bool launches_overlap = false;

}  // namespace ftune::kernels
