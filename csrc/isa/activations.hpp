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

void narrow(const float* row, int count, uint16_t* result) {
    for (int i = 0; i < count; i += kLanes) store_shorts(result + i, to_halves(load(row + i)));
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
