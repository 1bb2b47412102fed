// Quantised weights. Compiled once for each instruction set.
#include <initializer_list>

#include "isa/quantizer.hpp"

namespace kvfold {

extern const WeightKernel KVFOLD_KERNEL;
const WeightKernel KVFOLD_KERNEL{.quantize_input = quantize_input,
                                 .multiply = multiply_integers,
                                 .quantize_tile = quantize_tile,
                                 .widen_tile = widen_tile,
                                 .rotate_tile = rotate_tile};

} // namespace kvfold
