#pragma once

#include <string>
#include <vector>

#include "types.hpp"

namespace kvfold {

// The kernels that this CPU can run, fastest first.
std::vector<std::string> kernel_names();

// Throws std::invalid_argument for a name that is not among them.
Kernel find_kernel(const std::string& name);

} // namespace kvfold
