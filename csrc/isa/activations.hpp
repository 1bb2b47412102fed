// The elementwise parts of a decoder layer that need the instruction set's own vectors.
#pragma once

#include "isa/plain.hpp"

namespace kvfold {
namespace {

KVFOLD_INLINE Floats sigmoid(Floats x) {
    const Floats decay = exp_negative((Floats)((Words)x | 0x80000000));
    return (x < 0.0f ? decay : splat(1.0f)) / (1.0f + decay);
}

void apply_gate(Activation activation, float* gate, const float* up, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
        const Floats x = load(gate + i);
        // GELU's (1 + tanh(y)) / 2 is sigmoid(2y).
        const Floats logit = activation == Activation::silu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
        store(gate + i, x * sigmoid(logit) * load(up + i));
    }
}

void apply_softcap(float cap, float* logits, int count) {
    const int whole = count / kLanes * kLanes;
    cap_scores(cap, logits, whole);
    float rest[kLanes] = {};
    __builtin_memcpy(rest, logits + whole, sizeof(float) * (count - whole));
    cap_scores(cap, rest, kLanes);
    __builtin_memcpy(logits + whole, rest, sizeof(float) * (count - whole));
}

// Rounds to the nearest float16, ties to even, and saturates.
void narrow(const float* row, int count, uint16_t* result) {
    for (int i = 0; i < count; i += kLanes) {
        const Words bits = (Words)load(row + i);
        Floats magnitude = (Floats)(bits & 0x7fffffff);
        magnitude = magnitude < 65504.0f ? magnitude : splat(65504.0f);
        const Words subnormal = (Words)(magnitude + 0.5f) - 0x3f000000; // the sum's last bit is worth 2^-24
        const Words normal = ((Words)magnitude - (112 << 23) + 0xfff + ((Words)magnitude >> 13 & 1)) >> 13;
        store_shorts(result + i, (magnitude < 0x1p-14f ? subnormal : normal) | (bits >> 16 & 0x8000));
    }
}

template <class T> void widen_as(const uint8_t* row, int count, float* result) {
    for (int i = 0; i < count; i += kLanes) store(result + i, load(reinterpret_cast<const T*>(row) + i));
}

void widen(Kind kind, const uint8_t* row, int count, float* result) {
    if (kind == Kind::float32) widen_as<float>(row, count, result);
    else if (kind == Kind::float16) widen_as<Half>(row, count, result);
    else widen_as<BrainHalf>(row, count, result);
}

} // namespace
} // namespace kvfold
