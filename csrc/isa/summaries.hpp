// Scores from the summaries of pages of keys: recall's sketches and Quest's boxes. docs/architecture.md has the
// layouts.
//
// A sketch's steps are folded into the query and rounded to 8 bits, which is still far finer than its codes. A lane is
// a token, and one instruction multiplies four of its channels.
#pragma once

#include "isa/packed.hpp"

namespace kvfold {
namespace {

constexpr int kSketchQueries = 4;
constexpr int kSummedChannels = 128; // before 16-bit sums are widened: 64 * 3 * 127 fits

using SignedHalves = int16_t __attribute__((vector_size(4 * kLanes)));

// Adds the products of the four bytes in each lane, in a form that only `widened` reads.
KVFOLD_INLINE Ints add_byte_dots(Ints sum, Words codes, Words weights) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
    return sum;
#elif defined(KVFOLD_AVX512)
    return (Ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)codes, (__m512i)weights));
#elif defined(KVFOLD_AVX2)
    sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)codes, (__m256i)weights));
    asm("" : "+x"(sum)); // or GCC regroups the unrolled sums, and runs out of registers
    return sum;
#else
    const SignedHalves even = (SignedHalves)(weights << 8 & 0xff00ff00) >> 8, odd = (SignedHalves)weights >> 8;
    return (Ints)((SignedHalves)sum + (SignedHalves)(codes & 0x00ff00ff) * even + ((SignedHalves)codes >> 8) * odd);
#endif
}

KVFOLD_INLINE Ints widened(Ints sum) {
#if defined(__AVX512VNNI__)
    return sum;
#elif defined(KVFOLD_INTEGER_DOTS)
    return add_pair_dots(Ints{}, (Words)sum, Words{} + 0x10001);
#else
    return ((Ints)((Words)sum << 16) >> 16) + (sum >> 16);
#endif
}

// Rounds kSketchBlock products, which are at most 127 in size, to bytes.
KVFOLD_INLINE void store_bytes(int8_t* to, const float* numbers, Floats factor) {
#if defined(KVFOLD_AVX2)
    const auto whole = [&](int v) { return _mm256_cvtps_epi32(load(numbers + v * kLanes) * factor); };
    const __m256i mixed =
        _mm256_packs_epi16(_mm256_packs_epi32(whole(0), whole(1)), _mm256_packs_epi32(whole(2), whole(3)));
    store(to, _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    KVFOLD_UNROLL
    for (int c = 0; c < kSketchBlock; c += kLanes)
        store(to + c, __builtin_convertvector((Words)(load(numbers + c) * factor + 0x1.8p23f), Bytes));
#endif
}

// A token's score is offset + unit * the sum of weights[c] * code[c].
template <int Queries> struct SketchWeights {
    alignas(64) int8_t weights[Queries][kMaxWidth];
    float unit[Queries];
    float offset[Queries];
};

template <int Queries>
KVFOLD_INLINE void fold_steps(const float* queries, int width, const uint8_t* sketch, intptr_t ahead,
                              SketchWeights<Queries>& folded) {
    const Half *steps = reinterpret_cast<const Half*>(sketch), *bases = steps + width;
    alignas(64) float products[Queries][kMaxWidth + 64]; // rows 4 KiB apart would seem to the CPU to overlap
    Floats offsets[Queries] = {}, peaks[Queries] = {};
    for (int c = 0; c < width; c += kLanes) {
        if (c % 16 == 0) prefetch(sketch + 4 * c, ahead);
        const Floats step = load(steps + c), base = load(bases + c);
        KVFOLD_UNROLL
        for (int q = 0; q < Queries; ++q) {
            const Floats query = load(queries + q * width + c);
            store(products[q] + c, query * step);
            peaks[q] = max_magnitude(peaks[q], query * step);
            offsets[q] += query * base;
        }
    }
    const Floats offset = reduce_four<Sum>(offsets, 0);
    const Floats unit = max(reduce_four<Max>(peaks, 0), splat(1e-30f)) * (1.0f / 127), inverse = 1.0f / unit;
    KVFOLD_UNROLL
    for (int q = 0; q < Queries; ++q) {
        const int lane = q * (kLanes / 4);
        folded.offset[q] = offset[lane];
        folded.unit[q] = unit[lane];
        for (int c = 0; c < width; c += kSketchBlock)
            store_bytes(folded.weights[q] + c, products[q] + c, splat(inverse[lane]));
    }
}

template <int Bits, int Queries, int Vectors>
KVFOLD_INLINE void score_sketch(const SketchWeights<Queries>& folded, int width, const uint8_t* words, int tokens,
                                intptr_t ahead, const Matrix out) {
    constexpr uint32_t kMask = ((1 << Bits) - 1) * 0x01010101;
    for (int first = 0; first < width; first += kSummedChannels) {
        Ints sums[Queries][Vectors] = {};
        for (int c = first; c < smaller(width, first + kSummedChannels); c += 32 / Bits, words += 4 * tokens) {
            Words rest[Vectors];
            KVFOLD_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                if (v * kLanes % 16 == 0) prefetch(words + 4 * v * kLanes, ahead);
                rest[v] = read<Words>(words + 4 * v * kLanes);
            }
            KVFOLD_UNROLL
            for (int shift = 0; shift < 8; shift += Bits) {
                KVFOLD_UNROLL
                for (int q = 0; q < Queries; ++q) {
                    const Words weights = Words{} + read<uint32_t>(folded.weights[q] + c + 4 * shift / Bits);
                    KVFOLD_UNROLL
                    for (int v = 0; v < Vectors; ++v)
                        sums[q][v] = add_byte_dots(sums[q][v], rest[v] >> shift & kMask, weights);
                }
            }
        }
        KVFOLD_UNROLL
        for (int q = 0; q < Queries; ++q) {
            KVFOLD_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                float* to = out.row(q) + v * kLanes;
                store(to,
                      to_floats(widened(sums[q][v])) * folded.unit[q] + (first ? load(to) : splat(folded.offset[q])));
            }
        }
    }
}

// Folding is done a page ahead, as in PackedMixer.
template <int Bits, int Queries> void score_sketches(const Scan& scan, int q, int first, int last, const Matrix out) {
    SketchWeights<Queries> folded[2];
    const float* queries = scan.queries + q * scan.width;
    fold_steps(queries, scan.width, scan.summaries[first], 0, folded[first % 2]);
    for (int page = first; page < last; ++page) {
        const uint8_t *sketch = scan.summaries[page], *later = scan.summaries[smaller(page + 6, scan.readable - 1)];
        const intptr_t ahead = reinterpret_cast<intptr_t>(later) - reinterpret_cast<intptr_t>(sketch);
        if (page + 1 < last) fold_steps(queries, scan.width, scan.summaries[page + 1], ahead, folded[(page + 1) % 2]);
        for_runs<kAccumulators / 6>(scan.entries / kLanes, [&](auto vectors, int v) {
            score_sketch<Bits, Queries, decltype(vectors)::value>(
                folded[page % 2], scan.width, sketch + 4 * (scan.width + v * kLanes), scan.entries, ahead,
                out.from(q, (page - first) * scan.entries + v * kLanes));
        });
    }
}

// e^x for x <= 0, to 0.2%, which is all that bfloat16 keeps. It stops falling at 2^-72.
KVFOLD_INLINE Floats rough_exp(Floats x) {
    const Floats power = max(x * 1.44269504f, splat(-72.0f)), shifted = power + 0x1.8p23f;
    const Floats rest = power - (shifted - 0x1.8p23f);
    return (Floats)((Words)((rest * 0.2384f + 0.7034f) * rest + 1.0004f) + ((Words)shifted << 23));
}

void scan_sketches(const Scan& scan) {
    const Matrix scores{scan.scores, kScoreStride};
    const int step = kBlockTokens / scan.entries;
    for (int first = 0, block = 0; first < scan.pages; first += step, ++block) {
        const int last = smaller(scan.pages, first + step), count = (last - first) * scan.entries;
        for_runs<kSketchQueries>(scan.query_count, [&](auto run, int q) {
            if (scan.bits == 1) score_sketches<1, decltype(run)::value>(scan, q, first, last, scores);
            else score_sketches<2, decltype(run)::value>(scan, q, first, last, scores);
        });
        for (int q = 0; q < scan.query_count; ++q) {
            float* query_scores = scores.row(q);
            cap_scores(scan.softcap, query_scores, count);
            for (int t = 0; t < smaller(scan.begin - block * kBlockTokens, count); ++t) query_scores[t] = -kInfinity;
            Floats peak = splat(-__FLT_MAX__), other = peak, total{};
            for (int t = 0; t < count / 2; t += kLanes) {
                peak = max(load(query_scores + t), peak);
                other = max(load(query_scores + count - kLanes - t), other);
            }
            peak = reduce<Max>(max(peak, other));
            uint16_t* weights = static_cast<uint16_t*>(scan.output) + q * scan.stride + block * kBlockTokens;
            for (int t = 0; t < count; t += kLanes) {
                const Floats weight = rough_exp(load(query_scores + t) - peak);
                store_shorts(weights + t, (Words)weight >> 16);
                total += weight;
            }
            scan.peaks[block * scan.query_count + q] = peak[0];
            scan.totals[block * scan.query_count + q] = reduce<Sum>(total)[0];
        }
    }
}

void add_weights(const Scan& scan) {
    auto* weights = static_cast<BrainHalf*>(scan.output);
    for (int t = 0; t < scan.pages * scan.entries; t += kLanes) {
        const float* factors = scan.peaks + t / kBlockTokens * scan.query_count;
        Floats sum{};
        for (int q = 0; q < scan.query_count; ++q) sum += load(weights + q * scan.stride + t) * factors[q];
        store_shorts(weights + t, (Words)sum << 1 >> 16); // positive floats are ordered as their bits
    }
}

void scan_boxes(const Scan& scan) {
    for (int page = 0; page < scan.pages; ++page) {
        const uint8_t* later = scan.summaries[smaller(page + 8, scan.pages - 1)];
        const intptr_t ahead = reinterpret_cast<intptr_t>(later) - reinterpret_cast<intptr_t>(scan.summaries[page]);
        for (int box = 0; box < scan.entries; ++box) {
            const Half* low = reinterpret_cast<const Half*>(scan.summaries[page]) + 2 * box * scan.width;
            for (int line = 0; line < 2 * scan.width; line += 32) prefetch(low + line, ahead);
            for_runs<4>(scan.query_count, [&](auto run, int first) {
                constexpr int kQueries = decltype(run)::value;
                Floats sums[kQueries] = {};
                for (int c = 0; c < scan.width; c += kLanes) {
                    const Floats least = load(low + c), most = load(low + scan.width + c);
                    KVFOLD_UNROLL
                    for (int q = 0; q < kQueries; ++q) {
                        const Floats query = load(scan.queries + (first + q) * scan.width + c);
                        sums[q] += max(query * least, query * most);
                    }
                }
                const Floats bounds = reduce_four<Sum>(sums, 0);
                float* to = static_cast<float*>(scan.output) + first * scan.stride + page * scan.entries + box;
                KVFOLD_UNROLL
                for (int q = 0; q < kQueries; ++q) to[q * scan.stride] = bounds[q * (kLanes / 4)];
            });
        }
    }
}

} // namespace
} // namespace kvfold
