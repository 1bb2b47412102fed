// Linear layers with float32 activations, shared among threads.
#pragma once

#include <initializer_list>

#include "types.hpp"

namespace kvfold {

// A borrowed matrix [outputs, inputs] in float32, float16 or bfloat16.
struct Weights {
    const uint8_t* data;
    Kind kind;
    int32_t outputs, inputs;
    const float* bias = nullptr; // [outputs]

    int64_t row_bytes() const { return int64_t{inputs} * (kind == Kind::float32 ? 4 : 2); }
    const uint8_t* row(int64_t output) const { return data + output * row_bytes(); }

    // Throws std::invalid_argument unless `inputs` is a multiple of 16 and there are at least 16 outputs.
    void check() const;
};

struct Projection {
    const Weights& weights;
    float* result; // [rows, outputs]
};

// Multiplies `input` [rows, inputs] by each of the matrices, all in one parallel region.
void linear(const Kernel& kernel, const float* input, int rows, std::initializer_list<Projection> projections,
            int threads);

} // namespace kvfold
