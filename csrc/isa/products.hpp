// A linear layer with float32, float16 or bfloat16 weights, and float32 arithmetic.
#pragma once

#include "isa/plain.hpp"

namespace kvfold {
namespace {

constexpr int kPanelOutputs = 64;
constexpr int kPanelInputs = 96; // a float32 panel then fills half of the L1 cache
constexpr int kStreams = 4;
constexpr int kPrefetchBytes = 512;

// One output from each of kStreams parts of the weights.
template <int Rows, class T> KVFOLD_INLINE void dot_streams(const Product& product, int row, int output) {
    const int64_t inputs = product.inputs, gap = product.outputs / kStreams;
    const T* weights = reinterpret_cast<const T*>(product.weights) + output * inputs;
    const float* numbers = product.input + row * inputs;
    Floats sums[Rows][kStreams] = {};
    const auto add = [&](int64_t input) __attribute__((always_inline)) {
        KVFOLD_UNROLL
        for (int s = 0; s < kStreams; ++s) {
            const Floats weight = load(weights + s * gap * inputs + input);
            KVFOLD_UNROLL
            for (int r = 0; r < Rows; ++r) sums[r][s] += load(numbers + r * inputs + input) * weight;
        }
    };
    int64_t input = 0;
    do {
        KVFOLD_UNROLL
        for (int s = 0; s < kStreams; ++s) prefetch(weights + s * gap * inputs + input, kPrefetchBytes);
        KVFOLD_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) add(input + v * kLanes);
    } while ((input += kCodeBlock) < inputs);
    KVFOLD_UNROLL
    for (int r = 0; r < Rows; ++r) {
        const Floats totals = reduce<Sum, kLanes / kStreams>(fold<Sum, kStreams>(sums[r]));
        float* result = product.result + int64_t{row + r} * product.result_stride + output;
        KVFOLD_UNROLL
        for (int s = 0; s < kStreams; ++s) result[s * gap] = totals[s * (kLanes / kStreams)];
    }
}

// Reads each weight once, where it lies. The CPU fetches ahead in streams that lie far apart, and not in neighbouring
// rows, which share pages of memory.
template <class T> void multiply_few(const Product product) {
    for (int output = 0; output < product.outputs / kStreams; ++output)
        for_runs<kAccumulators / kStreams>(
            product.rows, [&](auto run, int row) { dot_streams<decltype(run)::value, T>(product, row, output); });
}

template <class T> void multiply_many(const Product& product) {
    alignas(64) float panel[kPanelInputs * kPanelOutputs];
    const int64_t stride = int64_t{sizeof(T)} * product.inputs;
    const Matrix numbers{const_cast<float*>(product.input), product.inputs};
    const Matrix result{product.result, product.result_stride};
    for (int output = 0; output < product.outputs; output += kPanelOutputs) {
        for (int input = 0; input < product.inputs; input += kPanelInputs) {
            const bool is_last = input + kPanelInputs >= product.inputs;
            const PlainRows<T> weights{
                product.weights + output * stride + input * sizeof(T), stride,
                smaller(kPanelOutputs, product.outputs - output), smaller(kPanelInputs, product.inputs - input),
                is_last ? kPanelOutputs * stride - input * intptr_t{sizeof(T)} : kPanelInputs * intptr_t{sizeof(T)}};
            mix_plain<false>(numbers.from(0, input), product.rows, transpose_rows(weights, panel),
                             result.from(0, output), input > 0 ? Output::add : Output::replace);
        }
    }
}

template <class T> void multiply_as(const Product& product) {
    product.rows <= kFewInputs ? multiply_few<T>(product) : multiply_many<T>(product);
}

void multiply(const Product& product) {
    if (product.kind == Kind::float32) multiply_as<float>(product);
    else if (product.kind == Kind::float16) multiply_as<Half>(product);
    else multiply_as<BrainHalf>(product);
}

} // namespace
} // namespace kvfold
