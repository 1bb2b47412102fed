// Linear layers with float32 activations, shared among threads.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>

#include "types.hpp"

namespace kvfold {

// A borrowed matrix [outputs, inputs]: rows of float32, float16 or bfloat16, or quantised tiles.
struct Weights {
    const uint8_t* data;
    Kind kind;
    int32_t outputs, inputs;
    const float* bias = nullptr; // [outputs]
    std::optional<WeightFormat> format;
    bool is_rotated = false;

    // Where the output's row begins, or the tile that holds it.
    const uint8_t* row(int64_t output) const;

    // Throws std::invalid_argument unless the inputs are a multiple of 16, or of 32 in tiles.
    void check() const;
    // It also throws unless the matrix has this shape.
    void check(int expected_outputs, int expected_inputs) const;

    // Some consecutive outputs. `first` is a multiple of 16.
    Weights slice(int first, int count) const;
};

struct RowRange {
    int begin, end;
};

struct Projection {
    const Weights& weights;
    float* result;                     // [rows, outputs]
    std::optional<RowRange> rows = {}; // of the input and of the result; by default all
};

// Multiplies `input` [rows, inputs] by each of the matrices, all in one parallel region.
void linear(const Kernel& kernel, const float* input, int rows, std::span<const Projection> projections, int threads);

inline void linear(const Kernel& kernel, const float* input, int rows, std::initializer_list<Projection> projections,
                   int threads) {
    linear(kernel, input, rows, std::span(projections), threads);
}

} // namespace kvfold
