// Quantised weights, which have the same bytes in memory and in a file. docs/reference/formats.md describes them.
//
// A matrix is cut into tiles of 16 outputs, and a tile into groups of 32 inputs. SIMD lanes run along the outputs, so
// one broadcast of four activations serves a whole tile, and no sum across lanes is ever needed.
#pragma once

#include <cstdint>

namespace kvfold {

constexpr int kTileOutputs = 16;
constexpr int kGroupInputs = 32;
constexpr int kQuads = kGroupInputs / 4;      // a quad is one output's codes for four inputs, in one 32-bit word
constexpr int kPlaneBytes = 4 * kTileOutputs; // a word for each output
constexpr int kHeaderBytes = 2 * kTileOutputs;
constexpr int kSuperGroups = 8; // that share two float16 factors for each output, in a format with nested scales

// Each holds the values of the GGUF type of its name exactly. A weight is scale * code - offset.
enum class WeightFormat : int32_t {
    q8_0, // a float16 scale, and signed codes
    q4_0, // a float16 scale, and an offset of 8 scales
    q4_k, // an int8 scale and an int8 offset, each times its factor
    q5_k,
    q6_k, // an int8 scale for each half of the group, times the first factor, and an offset of 32 scales
};

// Internal linkage, since each instruction set's kernel includes these.
namespace {

constexpr int code_bits(WeightFormat format) {
    return format == WeightFormat::q8_0 ? 8 : format == WeightFormat::q6_k ? 6 : format == WeightFormat::q5_k ? 5 : 4;
}

constexpr bool has_nested_scales(WeightFormat format) { return format >= WeightFormat::q4_k; }

// A group is its header, and a plane for each bit of a code.
constexpr int64_t group_bytes(WeightFormat format) { return kHeaderBytes + code_bits(format) * kPlaneBytes; }

// The factors of a run of kSuperGroups groups come before it.
constexpr int64_t factors_offset(WeightFormat format, int group) {
    return group / kSuperGroups * (kSuperGroups * group_bytes(format) + 2 * kHeaderBytes);
}

constexpr int64_t group_offset(WeightFormat format, int group) {
    return group * group_bytes(format) +
           (has_nested_scales(format) ? (group / kSuperGroups + 1) * 2 * kHeaderBytes : 0);
}

constexpr int64_t tile_bytes(WeightFormat format, int inputs) {
    return group_offset(format, inputs / kGroupInputs - 1) + group_bytes(format);
}

// Eight-bit quads have a plane each. Otherwise plane j holds the low four bits of quads j and j + 4, and the planes
// after those hold the remaining bits of consecutive quads, from the lowest bit of each byte up.
inline void store_codes(int bits, const uint32_t (&quads)[kQuads][kTileOutputs], uint8_t* target) {
    uint32_t planes[kQuads][kTileOutputs] = {};
    const int high_bits = bits - 4;
    for (int quad = 0; quad < kQuads; ++quad)
        for (int output = 0; output < kTileOutputs; ++output) {
            const uint32_t codes = quads[quad][output];
            if (bits == 8) planes[quad][output] = codes;
            else planes[quad % 4][output] |= (codes & 0x0f0f0f0f) << quad / 4 * 4;
            if (high_bits == 1 || high_bits == 2)
                planes[4 + quad * high_bits / 8][output] |= (codes >> 4 & 0x03030303) << quad * high_bits % 8;
        }
    __builtin_memcpy(target, planes, bits * kPlaneBytes);
}

} // namespace

// One token's activations for a group, in 8 bits.
struct InputGroup {
    int8_t codes[kGroupInputs];
    float scale;
    float sum;          // of the scaled codes
    float half_sums[2]; // the same for each half
};

constexpr int kMostProductRows = 128;

// result = input times the transposed weights, for whole tiles but the last.
struct IntegerProduct {
    const InputGroup* input; // [rows, groups]
    const uint8_t* tiles;
    WeightFormat format;
    int32_t rows, inputs, outputs;
    float* result;
    int32_t result_stride;
};

// One tile to quantise.
struct TileSource {
    float* weights; // [inputs, 16], which it overwrites
    int32_t inputs;
    WeightFormat format;
    // GPTQ's upper Cholesky factor of the inverse Hessian, in diagonal blocks: [inputs, block]. Null rounds each alone.
    const float* feedback;
    int32_t block;
    uint8_t* tile;
};

// What is compiled once for each instruction set that multiplies integers in its own way.
//
// Weights may be *rotated*: each group of each output is multiplied by the orthonormal Hadamard matrix before it is
// quantised, and so is each group of activations. That changes no product, and spreads an outlier over its group.
struct WeightKernel {
    void (*quantize_input)(const float* input, int64_t count, bool rotate, InputGroup* groups);
    void (*multiply)(const IntegerProduct&);
    void (*quantize_tile)(const TileSource&);
    void (*widen_tile)(WeightFormat, const uint8_t* tile, int inputs, float* weights); // to [inputs, 16]
    void (*rotate_tile)(float* weights, int inputs);
};

} // namespace kvfold
