#include "model/families/mamba.hpp"

#include <cmath>

namespace ftune::families {

MambaDescription describe_mamba(const Config& config, const std::string& module,
                                const NormDescription& norm, ops::MambaShape shape, bool bias) {
  std::vector<double> limits = config.numbers("time_step_limit");
  if (limits.empty()) limits = {0, INFINITY};
  if (limits.size() != 2) config.refuse("time_step_limit", "expected two numbers");
  shape.dt_min = limits[0];
  shape.dt_max = limits[1];
  shape.epsilon = norm.epsilon;

  return {{.module = module,
           .norm = norm,
           .in = {norm.width, {{module + ".in_proj", shape.inputs(), bias}}},
           .out = {shape.outputs(), {{module + ".out_proj", norm.width, bias}}}},
          shape};
}

}  // namespace ftune::families
