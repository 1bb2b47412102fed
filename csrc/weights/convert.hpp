// Makes tiles of quantised weights from floats or from GGUF's blocks, and floats from tiles.
#pragma once

#include "decoder/linear.hpp"

namespace kvfold {

// GPTQ's feedback, as TileSource describes it.
struct Feedback {
    const float* factor = nullptr;
    int block = 0;
};

// Writes the tiles of `target`. Throws std::invalid_argument if a weight is not finite, or too large for its scale.
void quantize(const Kernel& kernel, const Weights& source, const Weights& target, Feedback feedback, int threads);

// The bytes of one row of `inputs` weights in a GGUF file. Throws std::invalid_argument unless those are whole blocks.
int64_t gguf_row_bytes(WeightFormat format, int inputs);

// Writes the tiles of `target`, with the very values of these rows.
void repack_gguf(const uint8_t* rows, const Weights& target, int threads);

// Writes `count` consecutive rows of any weights in float32.
void widen_rows(const Kernel& kernel, const Weights& weights, int64_t first, int count, float* rows);

} // namespace kvfold
