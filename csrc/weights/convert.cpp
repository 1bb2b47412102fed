#include "weights/convert.hpp"

#include <cmath>
#include <cstring>

#include "tasks.hpp"

namespace kvfold {
namespace {

constexpr float kLargestWeight = 32768; // so that every scale fits in float16, also after a rotation

uint8_t* writable_tile(const Weights& weights, size_t tile) {
    return const_cast<uint8_t*>(weights.row(tile * kTileOutputs));
}

size_t tile_count(const Weights& weights) { return (weights.outputs + kTileOutputs - 1) / kTileOutputs; }

// One output's part of a group, as GGUF's block of the same type holds it. The layouts are those of ggml-common.h.
struct GgufGroup {
    uint8_t codes[kGroupInputs];
    uint8_t header[2];  // a float16, or two int8
    uint8_t factors[4]; // two float16
};

constexpr int gguf_block_bytes(WeightFormat format) {
    constexpr int kBytes[] = {34, 18, 144, 176, 210};
    return kBytes[int(format)];
}

GgufGroup read_plain_block(WeightFormat format, const uint8_t* block) {
    GgufGroup group{.header = {block[0], block[1]}};
    if (format == WeightFormat::q8_0) std::memcpy(group.codes, block + 2, kGroupInputs);
    else
        for (int i = 0; i < 16; ++i) group.codes[i] = block[2 + i] & 15, group.codes[16 + i] = block[2 + i] >> 4;
    return group;
}

// Q4_K and Q5_K: the factors, twelve bytes of 6-bit scales and offsets, any fifth bits, and then the nibbles.
GgufGroup read_offset_block(WeightFormat format, const uint8_t* block, int index) {
    GgufGroup group{.factors = {block[0], block[1], block[2], block[3]}};
    const uint8_t *fields = block + 4, *fifth_bits = block + 16;
    for (int field = 0; field < 2; ++field)
        group.header[field] = index < 4
                                  ? fields[index + 4 * field] & 63
                                  : (fields[index + 4] >> 4 * field & 15) | fields[index - 4 + 4 * field] >> 6 << 4;
    const bool has_fifth = format == WeightFormat::q5_k;
    const uint8_t* nibbles = block + (has_fifth ? 48 : 16) + index / 2 * 32;
    for (int i = 0; i < kGroupInputs; ++i)
        group.codes[i] = (nibbles[i] >> index % 2 * 4 & 15) | (fifth_bits[i] >> index & has_fifth) << 4;
    return group;
}

// Q6_K: the nibbles, the upper two bits, sixteen scales, and the factor.
GgufGroup read_q6_block(const uint8_t* block, int index) {
    GgufGroup group{.header = {block[192 + 2 * index], block[193 + 2 * index]}, .factors = {block[208], block[209]}};
    const uint8_t *nibbles = block + index / 4 * 64 + index % 2 * 32, *upper = block + 128 + index / 4 * 32;
    for (int i = 0; i < kGroupInputs; ++i)
        group.codes[i] = (nibbles[i] >> index % 4 / 2 * 4 & 15) | (upper[i] >> index % 4 * 2 & 3) << 4;
    return group;
}

GgufGroup read_gguf_group(WeightFormat format, const uint8_t* row, int group) {
    if (!has_nested_scales(format)) return read_plain_block(format, row + group * gguf_block_bytes(format));
    const uint8_t* block = row + group / kSuperGroups * gguf_block_bytes(format);
    const int index = group % kSuperGroups;
    return format == WeightFormat::q6_k ? read_q6_block(block, index) : read_offset_block(format, block, index);
}

} // namespace

void quantize(const Kernel& kernel, const Weights& source, const Weights& target, Feedback feedback, int threads) {
    source.check(), target.check();
    require(target.format && source.outputs == target.outputs && source.inputs == target.inputs,
            "the tiles do not match the weights");
    require(!feedback.factor || (feedback.block > 0 && feedback.block % kGroupInputs == 0), "a block is whole groups");
    const int inputs = source.inputs;
    run_tasks(tile_count(target), threads, [&](size_t tile) {
        const int count = std::min<int>(kTileOutputs, source.outputs - tile * kTileOutputs);
        std::vector<float> rows(size_t(kTileOutputs) * inputs), columns(rows.size());
        widen_rows(kernel, source, tile * kTileOutputs, count, rows.data());
        int are_in_range = 1;
        for (const float weight : rows) are_in_range &= std::abs(weight) <= kLargestWeight;
        require(are_in_range, "a weight is not finite, or is above 32,768");
        for (int input = 0; input < inputs; ++input)
            for (int row = 0; row < kTileOutputs; ++row)
                columns[input * kTileOutputs + row] = rows[row * inputs + input];
        if (target.is_rotated) kernel.weights->rotate_tile(columns.data(), inputs);
        kernel.weights->quantize_tile({.weights = columns.data(),
                                       .inputs = inputs,
                                       .format = *target.format,
                                       .feedback = feedback.factor,
                                       .block = feedback.block,
                                       .tile = writable_tile(target, tile)});
    });
}

int64_t gguf_row_bytes(WeightFormat format, int inputs) {
    const int block_inputs = kGroupInputs * (has_nested_scales(format) ? kSuperGroups : 1);
    require(inputs % block_inputs == 0, "a row is not whole blocks");
    return int64_t{inputs} / block_inputs * gguf_block_bytes(format);
}

void repack_gguf(const uint8_t* rows, const Weights& target, int threads) {
    target.check();
    require(target.format && !target.is_rotated, "GGUF's blocks go to tiles that are not rotated");
    const WeightFormat format = *target.format;
    const int64_t row_bytes = gguf_row_bytes(format, target.inputs);
    run_tasks(tile_count(target), threads, [&](size_t index) {
        uint8_t* tile = writable_tile(target, index);
        for (int group = 0; group < target.inputs / kGroupInputs; ++group) {
            uint32_t quads[kQuads][kTileOutputs];
            uint8_t* header = tile + group_offset(format, group);
            for (int output = 0; output < kTileOutputs; ++output) {
                const int64_t row = index * kTileOutputs + output;
                const GgufGroup read =
                    row < target.outputs ? read_gguf_group(format, rows + row * row_bytes, group) : GgufGroup{};
                for (int quad = 0; quad < kQuads; ++quad) std::memcpy(&quads[quad][output], read.codes + 4 * quad, 4);
                if (!has_nested_scales(format)) {
                    std::memcpy(header + 2 * output, read.header, 2);
                    continue;
                }
                for (int field = 0; field < 2; ++field) {
                    header[field * kTileOutputs + output] = read.header[field];
                    uint8_t* factor = tile + factors_offset(format, group) + field * kHeaderBytes + 2 * output;
                    std::memcpy(factor, read.factors + 2 * field, 2);
                }
            }
            store_codes(code_bits(format), quads, header + kHeaderBytes);
        }
    });
}

void widen_rows(const Kernel& kernel, const Weights& weights, int64_t first, int count, float* rows) {
    const int inputs = weights.inputs;
    if (!weights.format) return kernel.widen(weights.kind, weights.row(first), count * inputs, rows);
    thread_local Buffer buffer;
    float* columns = buffer.reserve(size_t(kTileOutputs) * inputs);
    for (int64_t row = first; row < first + count; ++row, rows += inputs) {
        if (row == first || row % kTileOutputs == 0) {
            kernel.weights->widen_tile(*weights.format, weights.row(row), inputs, columns);
            if (weights.is_rotated) kernel.weights->rotate_tile(columns, inputs);
        }
        for (int input = 0; input < inputs; ++input) rows[input] = columns[input * kTileOutputs + row % kTileOutputs];
    }
}

} // namespace kvfold
