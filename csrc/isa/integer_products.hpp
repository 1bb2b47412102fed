// A linear layer with quantised weights and 8-bit activations. Within a group, all arithmetic is exact in integers.
#pragma once

#include "isa/weight_tiles.hpp"

namespace kvfold {
namespace {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define KVFOLD_VNNI
#endif

#if defined(KVFOLD_INTEGER_DOTS)
constexpr int kSignedBias = 128; // x86 takes only unsigned weights, so 8-bit codes are moved up by this
#else
constexpr int kSignedBias = 0;
#endif

// Sums, in each lane, the products of a quad of weights with a quad of activations.
template <int Bits> struct QuadDots {
    Ints total;

    // `index` counts the calls from 0, and must be a constant. They cover one part of a group.
    KVFOLD_INLINE void add(int index, Words weights, Words inputs) {
#if defined(KVFOLD_VNNI)
        if (index == 0) total = Ints{};
        // With the intrinsic, GCC copies every accumulator twice in each round of the loop.
#if defined(KVFOLD_AVX512)
        asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
#else
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(weights), "x"(inputs));
#endif
#elif defined(KVFOLD_INTEGER_DOTS)
        // Sums of pairs stay in 16 bits for as many quads as cannot overflow them.
        constexpr int kDepth = smaller(kQuads, 256 >> Bits);
        const Pairs pairs = multiply_pairs(weights, inputs);
        partial = index % kDepth ? partial + pairs : pairs;
        asm("" : "+v"(partial)); // or GCC reorders the sums, and runs out of registers
        if (index % kDepth < kDepth - 1) return;
        total = add_pair_dots(index < kDepth ? Ints{} : total, (Words)partial, Words{} + 0x00010001);
        asm("" : "+v"(total));
#elif defined(__ARM_FEATURE_DOTPROD)
        total = (Ints)vdotq_s32((int32x4_t)(index ? total : Ints{}), (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(KVFOLD_NEON)
        const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)inputs;
        const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
        total = (Ints)vpadalq_s16((int32x4_t)(index ? total : Ints{}), pairs);
#else
        using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));
        using UnsignedPairs = uint16_t __attribute__((vector_size(4 * kLanes)));
        const auto even = [](Words bytes) { return (Pairs)((UnsignedPairs)bytes << 8) >> 8; };
        const Words pairs = (Words)(even(weights) * even(inputs) + ((Pairs)weights >> 8) * ((Pairs)inputs >> 8));
        total = (index ? total : Ints{}) + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
    }

#if defined(KVFOLD_INTEGER_DOTS) && !defined(KVFOLD_VNNI)
    using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));
    Pairs partial;

    static KVFOLD_INLINE Pairs multiply_pairs(Words unsigned_bytes, Words bytes) {
#if defined(KVFOLD_AVX512)
        return (Pairs)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)bytes);
#else
        return (Pairs)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)bytes);
#endif
    }
#endif
};

// A quad as QuadDots takes it.
template <WeightFormat Format>
KVFOLD_INLINE Words biased_quad(const PackedGroup<Format>& group, int index, int vector) {
    return group.quad(index, vector) ^ (code_bits(Format) == 8 ? kSignedBias * 0x01010101u : 0);
}

// A group that has been unpacked once, for all the tokens of a prefill.
template <int Bits, int Parts> struct WideGroup {
    static constexpr int kBits = Bits, kParts = Parts;

    Words quads[kQuads][kTileVectors];
    Floats scales[Parts][kTileVectors], offsets[Parts][kTileVectors];

    template <class Group> KVFOLD_INLINE void fill(const Group& group) {
        KVFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
            KVFOLD_UNROLL
            for (int index = 0; index < kQuads; ++index) quads[index][v] = biased_quad(group, index, v);
            KVFOLD_UNROLL
            for (int part = 0; part < Parts; ++part)
                scales[part][v] = group.scale(part, v), offsets[part][v] = group.offset(part, v);
        }
    }

    friend KVFOLD_INLINE Words biased_quad(const WideGroup& group, int index, int vector) {
        return group.quads[index][vector];
    }
    KVFOLD_INLINE Floats scale(int part, int vector) const { return scales[part][vector]; }
    KVFOLD_INLINE Floats offset(int part, int vector) const { return offsets[part][vector]; }
};

// Adds one group's products to the sums of `Rows` tokens, whose activations lie `stride` groups apart.
template <int Rows, class Group>
KVFOLD_INLINE void add_group(const Group& group, const InputGroup* inputs, int64_t stride,
                             Floats (*sums)[kTileVectors]) {
    constexpr int kPartQuads = kQuads / Group::kParts;
    KVFOLD_UNROLL
    for (int part = 0; part < Group::kParts; ++part) {
        QuadDots<Group::kBits> dots[Rows][kTileVectors];
        KVFOLD_UNROLL
        for (int index = 0; index < kPartQuads; ++index) {
            const int quad = part * kPartQuads + index;
            Words weights[kTileVectors];
            KVFOLD_UNROLL
            for (int v = 0; v < kTileVectors; ++v) weights[v] = biased_quad(group, quad, v);
            KVFOLD_UNROLL
            for (int row = 0; row < Rows; ++row) {
                const Words input = Words{} + read<uint32_t>(inputs[row * stride].codes + 4 * quad);
                KVFOLD_UNROLL
                for (int v = 0; v < kTileVectors; ++v) dots[row][v].add(index, weights[v], input);
            }
        }
        KVFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
            const Floats scale = group.scale(part, v);
            const Floats offset = Group::kBits == 8 ? scale * float(kSignedBias) : group.offset(part, v);
            KVFOLD_UNROLL
            for (int row = 0; row < Rows; ++row) {
                const InputGroup& input = inputs[row * stride];
                Floats sum = sums[row][v] + to_floats(dots[row][v].total) * (scale * input.scale);
                if (Group::kBits < 8 || kSignedBias)
                    sum -= offset * (Group::kParts == 1 ? input.sum : input.half_sums[part]);
                sums[row][v] = sum;
            }
        }
    }
}

// The tokens that one pass over a group serves, as far as the registers go.
constexpr int kPassRows = kTileVectors == 1 ? 8 : kTileVectors == 2 || kAccumulators > 12 ? 4 : 2;

KVFOLD_INLINE void prefetch_bytes(const uint8_t* first, int count) {
    KVFOLD_UNROLL
    for (int line = 0; line < count; line += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(first) + line), 0, 3);
}

KVFOLD_INLINE void store_sums(const IntegerProduct& product, int row, int output, const Floats (&sums)[kTileVectors]) {
    float* result = product.result + int64_t{row} * product.result_stride + output;
    if (output + kTileOutputs <= product.outputs) __builtin_memcpy(result, sums, sizeof sums);
    else __builtin_memcpy(result, sums, sizeof(float) * (product.outputs - output));
}

constexpr int kAheadBytes = 1024;
constexpr int kMostStreams = 4;

// A few tokens, from `row` on, straight from the packed tiles. The CPU fetches fastest from streams that lie far apart.
template <WeightFormat Format, int Rows>
__attribute__((noinline)) void multiply_streams(const IntegerProduct& product, int row, int first, int streams,
                                                int gap) {
    const int groups = product.inputs / kGroupInputs;
    const int64_t bytes = tile_bytes(Format, product.inputs);
    Floats sums[kMostStreams][Rows][kTileVectors] = {};
    for (int group = 0; group < groups; ++group)
        for (int stream = 0; stream < streams; ++stream) {
            const PackedGroup<Format> packed(product.tiles + (first + stream * gap) * bytes, group);
            prefetch_bytes(packed.header + kAheadBytes, group_bytes(Format));
            add_group<Rows>(packed, product.input + int64_t{row} * groups + group, groups, sums[stream]);
        }
    for (int stream = 0; stream < streams; ++stream)
        for (int i = 0; i < Rows; ++i)
            store_sums(product, row + i, (first + stream * gap) * kTileOutputs, sums[stream][i]);
}

template <WeightFormat Format> void multiply_few_rows(const IntegerProduct& product) {
    const auto multiply_tiles = [&](int first, int streams, int gap) {
        for_runs<kPassRows>(product.rows, [&](auto rows, int row) {
            multiply_streams<Format, rows.value>(product, row, first, streams, gap);
        });
    };
    const int streams = code_bits(Format) == 8 || product.rows > 1 ? 2 : kMostStreams;
    const int tiles = (product.outputs + kTileOutputs - 1) / kTileOutputs, gap = tiles / streams;
    for (int tile = 0; tile < gap; ++tile) multiply_tiles(tile, streams, gap);
    if (tiles % streams) multiply_tiles(gap * streams, tiles % streams, 1);
}

constexpr int kPanelGroups = 32; // unpacked, they fill two thirds of the L1 cache

template <int Rows, class Group>
void multiply_panel(const Group* panel, int groups, const InputGroup* inputs, int64_t stride, const uint8_t* ahead,
                    int ahead_lines, Floats (*sums)[kTileVectors]) {
    for (int group = 0; group < groups; ++group) {
        for (int line = 0; line < ahead_lines; ++line) prefetch_bytes(ahead + 64 * (group * ahead_lines + line), 1);
        add_group<Rows>(panel[group], inputs + group, stride, sums);
    }
}

// Several tokens. While they go over one panel, the next is fetched.
template <WeightFormat Format> void multiply_rows(const IntegerProduct& product) {
    using Packed = PackedGroup<Format>;
    constexpr int kLines = (group_bytes(Format) + 8 + 63) / 64;
    const int groups = product.inputs / kGroupInputs, passes = (product.rows + kPassRows - 1) / kPassRows;
    const int ahead_lines = (kLines + passes - 1) / passes;
    WideGroup<Packed::kBits, Packed::kParts> panel[kPanelGroups];
    Floats sums[kMostProductRows][kTileVectors];
    const uint8_t* tile = product.tiles;
    for (int output = 0; output < product.outputs; output += kTileOutputs, tile += tile_bytes(Format, product.inputs)) {
        __builtin_memset(sums, 0, product.rows * sizeof sums[0]);
        for (int first = 0; first < groups; first += kPanelGroups) {
            const int count = smaller(kPanelGroups, groups - first);
            for (int group = 0; group < count; ++group) panel[group].fill(Packed(tile, first + group));
            const uint8_t* next = Packed(tile, first + count - 1).header + group_bytes(Format);
            int fetched = 0;
            for_runs<kPassRows>(product.rows, [&](auto rows, int row) {
                const int lines = smaller(ahead_lines, kLines - fetched);
                multiply_panel<rows.value>(panel, count, product.input + int64_t{row} * groups + first, groups,
                                           next + 64 * count * fetched, lines, sums + row);
                fetched += lines;
            });
        }
        for (int row = 0; row < product.rows; ++row) store_sums(product, row, output, sums[row]);
    }
}

void multiply_integers(const IntegerProduct& product) {
    with_format(product.format, [&](auto tag) {
        product.rows <= 2 * kPassRows ? multiply_few_rows<tag.value>(product) : multiply_rows<tag.value>(product);
    });
}

constexpr int kGroupVectors = kGroupInputs / kLanes;

template <int Distance = 1> KVFOLD_INLINE void rotate_group(Floats (&group)[kGroupVectors]) {
    if constexpr (Distance < kLanes) {
        const Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
        for (Floats& vector : group) vector = swap_lanes<Distance>(vector, Lanes{}) + vector * signs;
    } else {
        for (int v = 0; v < kGroupVectors; ++v) {
            if (v & Distance / kLanes) continue;
            const Floats a = group[v], b = group[v + Distance / kLanes];
            group[v] = a + b, group[v + Distance / kLanes] = a - b;
        }
    }
    if constexpr (2 * Distance < kGroupInputs) rotate_group<2 * Distance>(group);
}

KVFOLD_INLINE Floats round_nearest(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }

// The scale also keeps the sum of each pair of codes within 128. Times any unsigned byte, the pair then fits the 16
// bits of AVX2's multiplication, which spares 8-bit weights a fourth of their instructions for a third of a bit. A
// group with a value that is not finite gets such a scale, which then shows in the result.
void quantize_input(const float* input, int64_t count, bool rotate, InputGroup* groups) {
    using Chars = int8_t __attribute__((vector_size(kLanes)));
    for (InputGroup* group = groups; group < groups + count / kGroupInputs; ++group, input += kGroupInputs) {
        Floats values[kGroupVectors], peak{}, not_finite{}, half_sums[2] = {};
        for (int v = 0; v < kGroupVectors; ++v) values[v] = load(input + v * kLanes);
        if (rotate) rotate_group(values);
        for (const Floats vector : values) {
            peak = max_magnitude(max_magnitude(peak, vector), vector + swap_lanes<1>(vector, Lanes{}));
            not_finite += vector * 0.0f;
        }
        const float largest = reduce<Max>(peak)[0], inverse = largest > 1e-30f ? 127 / largest : 0;
        for (int v = 0; v < kGroupVectors; ++v) {
            const Floats shifted = values[v] * inverse + 0x1.8p23f; // its low bits hold the rounded value
            store(group->codes + v * kLanes, __builtin_convertvector((Ints)shifted, Chars));
            half_sums[2 * v / kGroupVectors] += shifted - 0x1.8p23f;
        }
        group->scale = (rotate ? largest * kHadamardScale : largest) / 127 + reduce<Sum>(not_finite)[0];
        for (int half = 0; half < 2; ++half) group->half_sums[half] = reduce<Sum>(half_sums[half])[0] * group->scale;
        group->sum = group->half_sums[0] + group->half_sums[1];
    }
}

} // namespace
} // namespace kvfold
