// Reads the codes and scales of a tile of quantised weights, in vectors that run along its outputs.
#pragma once

#include "isa/simd.hpp"
#include "weights/format.hpp"

namespace kvfold {
namespace {

constexpr int kTileVectors = kTileOutputs / kLanes;

template <WeightFormat Format> struct FormatTag {
    static constexpr WeightFormat value = Format;
};

template <class Body> KVFOLD_INLINE void with_format(WeightFormat format, Body&& body) {
    if (format == WeightFormat::q8_0) body(FormatTag<WeightFormat::q8_0>{});
    else if (format == WeightFormat::q4_0) body(FormatTag<WeightFormat::q4_0>{});
    else if (format == WeightFormat::q4_k) body(FormatTag<WeightFormat::q4_k>{});
    else if (format == WeightFormat::q5_k) body(FormatTag<WeightFormat::q5_k>{});
    else body(FormatTag<WeightFormat::q6_k>{});
}

KVFOLD_INLINE Floats load_signed_bytes(const uint8_t* from) {
#if defined(KVFOLD_AVX512)
    return to_floats((Ints)_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(KVFOLD_AVX2)
    return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
    using Chars = int8_t __attribute__((vector_size(kLanes)));
    return to_floats(__builtin_convertvector(read<Chars>(from), Ints));
#endif
}

// One group, where it lies in its tile. `vector` counts kLanes outputs.
template <WeightFormat Format> struct PackedGroup {
    static constexpr int kBits = code_bits(Format);
    static constexpr int kParts = Format == WeightFormat::q6_k ? 2 : 1; // with a scale each

    const uint8_t *header, *factors;

    PackedGroup(const uint8_t* tile, unsigned group)
        : header(tile + group_offset(Format, group)), factors(tile + factors_offset(Format, group)) {}

    KVFOLD_INLINE Words quad(int index, int vector) const {
        const auto plane = [&](int number) {
            return read<Words>(header + kHeaderBytes + number * kPlaneBytes + vector * sizeof(Words));
        };
        if constexpr (kBits == 8) return plane(index);
        const Words low = plane(index % 4) >> index / 4 * 4 & 0x0f0f0f0f;
        if constexpr (kBits == 4) return low;
        const int bit = index * (kBits - 4), shift = bit % 8;
        const Words high = plane(4 + bit / 8);
        return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & (kBits == 5 ? 0x10101010 : 0x30303030));
    }

    KVFOLD_INLINE Floats scale(int part, int vector) const {
        if constexpr (has_nested_scales(Format)) return nested(part, 0, vector);
        else return load(reinterpret_cast<const Half*>(header) + vector * kLanes);
    }

    KVFOLD_INLINE Floats offset(int part, int vector) const {
        if constexpr (Format == WeightFormat::q8_0) return Floats{};
        else if constexpr (Format == WeightFormat::q4_0) return scale(part, vector) * 8.0f;
        else if constexpr (Format == WeightFormat::q6_k) return scale(part, vector) * 32.0f;
        else return nested(1, 1, vector);
    }

  private:
    KVFOLD_INLINE Floats nested(int field, int factor, int vector) const {
        return load_signed_bytes(header + field * kTileOutputs + vector * kLanes) *
               load(reinterpret_cast<const Half*>(factors) + factor * kTileOutputs + vector * kLanes);
    }
};

void widen_tile(WeightFormat format, const uint8_t* tile, int inputs, float* weights) {
    with_format(format, [&](auto tag) {
        using Group = PackedGroup<tag.value>;
        for (int input = 0; input < inputs; input += 4) {
            const Group group(tile, input / kGroupInputs);
            const int quad = input / 4 % kQuads, part = quad * Group::kParts / kQuads;
            for (int vector = 0; vector < kTileVectors; ++vector)
                for (int byte = 0; byte < 4; ++byte) {
                    const Ints codes = (Ints)(group.quad(quad, vector) << (24 - 8 * byte)) >> 24;
                    store(weights + (input + byte) * kTileOutputs + vector * kLanes,
                          to_floats(codes) * group.scale(part, vector) - group.offset(part, vector));
                }
        }
    });
}

constexpr float kHadamardScale = 0.176776695f; // 1 / sqrt(32)

void rotate_tile(float* weights, int inputs) {
    for (float* group = weights; group < weights + inputs * kTileOutputs; group += kGroupInputs * kTileOutputs)
        for (int vector = 0; vector < kTileVectors; ++vector) {
            Floats columns[kGroupInputs];
            for (int i = 0; i < kGroupInputs; ++i) columns[i] = load(group + i * kTileOutputs + vector * kLanes);
            for (int distance = 1; distance < kGroupInputs; distance *= 2)
                for (int first = 0; first < kGroupInputs; first += 2 * distance)
                    for (int i = first; i < first + distance; ++i) {
                        const Floats a = columns[i], b = columns[i + distance];
                        columns[i] = a + b, columns[i + distance] = a - b;
                    }
            for (int i = 0; i < kGroupInputs; ++i)
                store(group + i * kTileOutputs + vector * kLanes, columns[i] * kHadamardScale);
        }
}

} // namespace
} // namespace kvfold
