// Matrix products straight from packed codes.
//
// Keys by channel and values by token are the same thing: rows of codes, each with its own scales. Scoring and
// averaging are then both a weighted sum of rows. The scales are folded into the weights, so that the inner loop
// multiplies bare codes, and SIMD lanes run along a row, so that it needs no horizontal sum.
#pragma once

#include "isa/plain.hpp"

namespace kvfold {
namespace {

constexpr int kMostRows = 128; // in one pass: 128 * 255 * 32,767 fits in 32 bits

struct PackedRows {
    const Half* scales; // [groups, rows]
    const Half* zeros;  // [groups, rows]
    const uint8_t* codes;
    int rows;
    int columns;
    int group;
    int bits;
    intptr_t ahead;

    explicit PackedRows(const Piece& piece) {
        const Format& format = *piece.format;
        const bool by_token = format.kind == Kind::rows;
        rows = by_token ? format.tokens : format.width;
        columns = by_token ? format.width : format.tokens;
        group = format.group;
        bits = format.bits;
        const int scale_count = group == columns ? rows : columns / group * rows;
        scales = reinterpret_cast<const Half*>(piece.data);
        zeros = scales + scale_count;
        codes = reinterpret_cast<const uint8_t*>(zeros + scale_count);
        ahead = reinterpret_cast<intptr_t>(piece.ahead) - reinterpret_cast<intptr_t>(piece.data);
    }

    int pair_bytes() const { return columns * bits / 4; }
    const uint8_t* pair(int row, int column) const { return codes + row / 2 * pair_bytes() + column * bits / 4; }
};

// A block holds 16 columns of two rows in `Bits` words, the even row in their low halves. Column c is in
// word c % Bits, at bit Bits * (c / Bits). These give the words and the shifts of vector `v` along a pair of rows.
template <int Bits> KVFOLD_INLINE Words load_codes(const uint8_t* pair, int v) {
    return load_repeated<Bits>(pair + 4 * (v / kBlockVectors * Bits + v * kLanes % Bits));
}

template <int Bits> KVFOLD_INLINE Words code_shifts(int v) {
    return (Words)(lane_numbers() + v % kBlockVectors * kLanes) / Bits * Bits;
}

// A code that is masked but not shifted down is too large by a power of two. This is the correction.
template <int Bits> KVFOLD_INLINE Floats unshift(int v) { return (Floats)((127 - code_shifts<Bits>(v)) << 23); }

template <int Bits> KVFOLD_INLINE Floats unshifted_codes(Words words, int v) {
    return to_floats((Ints)(words & (Words{} + ((1 << Bits) - 1)) << code_shifts<Bits>(v)));
}

// Row r contributes unit * weights[r] * code, and all rows together the offset.
template <int Queries> struct FoldedWeights {
#if defined(KVFOLD_INTEGER_DOTS)
    alignas(64) int16_t weights[Queries][kMostRows];
    float unit[Queries];
#else
    alignas(64) float weights[Queries][kMostRows];
#endif
    float offset[Queries];
};

// Reduces four vectors at a time, which shares most of the shuffles.
template <class Op, int Count> KVFOLD_INLINE Floats reduce_four(const Floats (&vectors)[Count], int first) {
    Floats four[4];
    KVFOLD_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = vectors[smaller(first + i, Count - 1)];
    return reduce<Op, kLanes / 4>(fold<Op, 4>(four));
}

// Folds the scales of rows [begin, end) into their weights. Indices count from a multiple of kLanes at or before
// `begin`. Other rows get a weight of zero, whatever their slots hold.
template <int Queries>
KVFOLD_INLINE void fold_weights(const Matrix weights, const Half* scales, const Half* zeros, int begin, int end,
                                FoldedWeights<Queries>& folded) {
    Floats offsets[Queries] = {};
#if defined(KVFOLD_INTEGER_DOTS)
    alignas(64) float products[Queries][kMostRows];
    Floats peaks[Queries];
    KVFOLD_UNROLL
    for (int q = 0; q < Queries; ++q) peaks[q] = splat(1e-30f);
#else
    auto& products = folded.weights;
#endif
    const auto fold_all = [&](auto keep) __attribute__((always_inline)) {
        for (int r = 0; r < end; r += kLanes) {
            const Floats scale = keep(load(scales + r), r), zero = keep(load(zeros + r), r);
            KVFOLD_UNROLL
            for (int q = 0; q < Queries; ++q) {
                const Floats weight = keep(load(weights.row(q) + r), r), product = weight * scale;
                store(products[q] + r, product);
                offsets[q] += weight * zero;
#if defined(KVFOLD_INTEGER_DOTS)
                peaks[q] = max_magnitude(peaks[q], product);
#endif
            }
        }
    };
    if (begin == 0 && end % kLanes == 0) fold_all([](Floats x, int) { return x; });
    else
        fold_all([&](Floats x, int r) {
            return (Words)(lane_numbers() + (r - begin)) < uint32_t(end - begin) ? x : Floats{};
        });

#if defined(KVFOLD_INTEGER_DOTS)
    Floats inverses[Queries];
#endif
    KVFOLD_UNROLL
    for (int first = 0; first < Queries; first += 4) {
        const Floats offset = reduce_four<Sum>(offsets, first);
#if defined(KVFOLD_INTEGER_DOTS)
        // Any factor that fits will do, and a rough one keeps the division off the path to the inner loop.
        const Floats inverse = rough_inverse(reduce_four<Max>(peaks, first)) * 32700.0f, unit = 1.0f / inverse;
#endif
        KVFOLD_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int q = first + i, lane = i * (kLanes / 4);
            if (q >= Queries) break;
            folded.offset[q] = offset[lane];
#if defined(KVFOLD_INTEGER_DOTS)
            folded.unit[q] = unit[lane];
            inverses[q] = splat(inverse[lane]);
#endif
        }
    }
#if defined(KVFOLD_INTEGER_DOTS)
    for (int r = 0; r < end; r += kLanes) {
        KVFOLD_UNROLL
        for (int q = 0; q < Queries; ++q) store_rounded(folded.weights[q] + r, load(products[q] + r) * inverses[q]);
    }
#endif
}

// Four blocks of 4-bit codes fill one 512-bit load, and uniform shifts take it apart with fewer instructions. Vector v
// then has the v-th quarter of every block, which is put right once, on the sums.
template <int Bits, int Vectors> constexpr bool kLoadsWhole = kLanes == 16 && Bits == 4 && Vectors == 4;

// AVX2 loads two blocks whole, and splits each byte into its low code and the byte itself, which needs no shift. The
// high code's sum is then the difference of their sums.
template <int Bits, int Vectors> constexpr bool kLoadsBytes = kLanes == 8 && Bits == 4 && Vectors % 4 == 0;

#if defined(KVFOLD_AVX2)
// Vectors v and v + 1, with two 16-bit codes in each lane.
template <int Bits, int Vectors> KVFOLD_INLINE void load_two_vectors(const uint8_t* pair, int v, Words (&codes)[2]) {
    constexpr uint32_t kMask = ((1 << Bits) - 1) * 0x10001;
    if constexpr (kLoadsBytes<Bits, Vectors>) {
        const __m256i words = read<__m256i>(pair + v / 4 * sizeof(Words));
        codes[1] = v % 4 ? (Words)_mm256_srli_epi16(words, 8) : (Words)words & 0x00ff00ff;
        codes[0] = codes[1] & kMask;
    } else {
        KVFOLD_UNROLL
        for (int i = 0; i < 2; ++i) codes[i] = load_codes<Bits>(pair, v + i) >> code_shifts<Bits>(v + i) & kMask;
    }
}

template <int Vectors> KVFOLD_INLINE void split_byte_sums(Ints (&sums)[Vectors]) {
    KVFOLD_UNROLL
    for (int v = 0; v < Vectors; v += 4) {
        const Ints quarters[4] = {sums[v], (sums[v + 1] - sums[v]) >> 4, sums[v + 2], (sums[v + 3] - sums[v + 2]) >> 4};
        KVFOLD_UNROLL
        for (int half = 0; half < 2; ++half) {
            const __m256i first = (__m256i)quarters[2 * half], second = (__m256i)quarters[2 * half + 1];
            sums[v + half] = (Ints)_mm256_permute2x128_si256(first, second, 0x20);
            sums[v + 2 + half] = (Ints)_mm256_permute2x128_si256(first, second, 0x31);
        }
    }
}
#elif defined(KVFOLD_INTEGER_DOTS)
// Two 16-bit codes in each lane.
template <int Bits, int Vectors> KVFOLD_INLINE void load_code_pairs(const uint8_t* pair, Words (&codes)[Vectors]) {
    constexpr uint32_t kMask = ((1 << Bits) - 1) * 0x10001;
    if constexpr (kLoadsWhole<Bits, Vectors>) {
        using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
        Words words = read<Words>(pair);
        asm("" : "+v"(words)); // or GCC loads them again for each shift
        KVFOLD_UNROLL
        for (int v = 0; v < 3; ++v) codes[v] = words >> 4 * v & kMask;
        codes[3] = (Words)((Halves)words >> 12);
    } else {
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v) codes[v] = load_codes<Bits>(pair, v) >> code_shifts<Bits>(v) & kMask;
    }
}
#endif

template <int Bits, int Queries, int Vectors>
__attribute__((noinline)) void mix_packed_strip(const FoldedWeights<Queries>& folded, int rows, const uint8_t* pair,
                                                intptr_t pair_bytes, intptr_t ahead, const Matrix out, bool add) {
#if defined(KVFOLD_INTEGER_DOTS)
    Ints sums[Queries][Vectors] = {};
#else
    Floats sums[Queries][Vectors] = {};
#endif
    if (rows <= 0) __builtin_unreachable();
    _Pragma("GCC unroll 2") for (intptr_t r = 0; r < rows; r += 2, pair += pair_bytes) {
        KVFOLD_UNROLL
        for (int line = 0; line < Vectors * kLanes * Bits / 4; line += 64) prefetch(pair + line, ahead);
#if defined(KVFOLD_AVX2)
        // In just this order, sixteen registers are enough. The compiler's own order spills sums to memory.
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; v += 2) {
            Words codes[2];
            load_two_vectors<Bits, Vectors>(pair, v, codes);
            KVFOLD_UNROLL
            for (int q = 0; q < Queries; ++q) {
                const Words weight = Words{} + read<uint32_t>(folded.weights[q] + r);
                KVFOLD_UNROLL
                for (int i = 0; i < 2; ++i) {
                    sums[q][v + i] = add_pair_dots(sums[q][v + i], codes[i], weight);
                    asm volatile("" : "+x"(sums[q][v + i]));
                }
            }
            if (Queries > 2) asm volatile("" ::: "memory"); // so that the weights are loaded again, and not kept
        }
#elif defined(KVFOLD_INTEGER_DOTS)
        Words codes[Vectors];
        load_code_pairs<Bits>(pair, codes);
        KVFOLD_UNROLL
        for (int q = 0; q < Queries; ++q) {
            const Words weight = Words{} + read<uint32_t>(folded.weights[q] + r);
            KVFOLD_UNROLL
            for (int v = 0; v < Vectors; ++v) sums[q][v] = add_pair_dots(sums[q][v], codes[v], weight);
        }
#else
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            const Words words = load_codes<Bits>(pair, v);
            const Floats even = unshifted_codes<Bits>(words, v), odd = unshifted_codes<Bits>(words >> 16, v);
            KVFOLD_UNROLL
            for (int q = 0; q < Queries; ++q)
                sums[q][v] = sums[q][v] + even * folded.weights[q][r] + odd * folded.weights[q][r + 1];
        }
#endif
    }
    KVFOLD_UNROLL
    for (int q = 0; q < Queries; ++q) {
        const Floats offset = splat(folded.offset[q]);
#if defined(KVFOLD_INTEGER_DOTS)
        const Floats unit = splat(folded.unit[q]);
        if constexpr (kLoadsWhole<Bits, Vectors>) transpose_quarters(sums[q]);
#endif
#if defined(KVFOLD_AVX2)
        if constexpr (kLoadsBytes<Bits, Vectors>) split_byte_sums(sums[q]);
#endif
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
#if defined(KVFOLD_INTEGER_DOTS)
            const Floats sum = to_floats(sums[q][v]) * unit + offset;
#else
            const Floats sum = sums[q][v] * unshift<Bits>(v) + offset;
#endif
            float* to = out.row(q) + v * kLanes;
            store(to, add ? load(to) + sum : sum);
        }
    }
}

template <class Body> KVFOLD_INLINE void with_bits(int bits, Body&& body) {
    if (bits == 4) body(Constant<4>{});
    else if (bits == 8) body(Constant<8>{});
    else body(Constant<2>{});
}

// Up to kMostRows rows of one group of columns.
struct Panel {
    const Half* scales;
    const Half* zeros;
    const uint8_t* codes;
    intptr_t ahead;
    int pair_bytes;
    int bits;
    int blocks;
    int begin, end; // of the rows
    int weight;     // the column of the weights that goes with row 0
    int out;        // the first column of the output
    bool add;
};

// out[q] = (or +=) the sum over r of weights[q][r] * the decoded row r, for pages that are queued and run together.
// It reads, and ignores, up to kLanes - 1 weights on either side of a page's own.
class PackedMixer {
  public:
    PackedMixer(Matrix weights, Matrix out, int queries) : weights_(weights), out_(out), queries_(queries) {}

    // Rows [begin, end) take the weights from column `weight` on, and go to the output from column `out` on.
    KVFOLD_INLINE void queue(const PackedRows& page, int begin, int end, int weight, int out, bool add) {
        for (int base = begin / kLanes * kLanes; base < end; base += kMostRows, add = true) {
            for (int column = 0, scale = base; column < page.columns; column += page.group, scale += page.rows) {
                if (count_ == kMostPanels) run();
                panels_[count_++] = {.scales = page.scales + scale,
                                     .zeros = page.zeros + scale,
                                     .codes = page.pair(base, column),
                                     .ahead = page.ahead,
                                     .pair_bytes = page.pair_bytes(),
                                     .bits = page.bits,
                                     .blocks = page.group / kCodeBlock,
                                     .begin = larger(begin - base, 0),
                                     .end = smaller(end - base, kMostRows),
                                     .weight = weight + base - begin,
                                     .out = out + column,
                                     .add = add};
            }
        }
    }

    void run() {
        if (count_ == 0) return;
        for_runs<kMostQueries>(queries_, [&](auto run, int q) { run_queries<decltype(run)::value>(q); });
        count_ = 0;
    }

  private:
    static constexpr int kMostPanels = 16;

    // Folding is one long chain of dependent steps. Done a panel ahead, it hides behind the inner loop.
    template <int Queries> __attribute__((noinline)) void run_queries(int q) const {
        FoldedWeights<Queries> folded[2];
        for (int i = 0; i <= count_; ++i) {
            if (i < count_) {
                const Panel& next = panels_[i];
                KVFOLD_UNROLL
                for (int line = 0; line < 2; ++line)
                    prefetch(next.scales + 32 * line, next.ahead), prefetch(next.zeros + 32 * line, next.ahead);
                fold_weights(weights_.from(q, next.weight), next.scales, next.zeros, next.begin, next.end,
                             folded[i % 2]);
            }
            if (i == 0) continue;
            const Panel& panel = panels_[i - 1];
            with_bits(panel.bits, [&](auto bits) {
                constexpr int kBits = decltype(bits)::value;
                for_runs<most_blocks(Queries)>(panel.blocks, [&](auto blocks, int block) {
                    mix_packed_strip<kBits, Queries, decltype(blocks)::value * kBlockVectors>(
                        folded[(i - 1) % 2], panel.end, panel.codes + block * 4 * kBits, panel.pair_bytes, panel.ahead,
                        out_.from(q, panel.out + block * kCodeBlock), panel.add);
                });
            });
        }
    }

    Matrix weights_, out_;
    int queries_;
    int count_ = 0;
    Panel panels_[kMostPanels];
};

// Decodes a piece of a page of rows, for keys that are stored a token at a time.
template <int Bits> PlainRows<float> unpack_rows(const Piece& piece, float* tile) {
    const PackedRows page(piece);
    for (int column = 0, scale = 0; column < page.columns; column += page.group, scale += page.rows) {
        alignas(64) float scales[kMaxPageTokens], zeros[kMaxPageTokens];
        for (int r = 0; r < page.rows; r += kLanes) {
            store(scales + r, load(page.scales + scale + r));
            store(zeros + r, load(page.zeros + scale + r));
        }
        for (int at = column; at < column + page.group; at += kCodeBlock) {
            KVFOLD_UNROLL
            for (int v = 0; v < kBlockVectors; ++v) {
                const int c = at + v * kLanes;
                const Floats offset = piece.frame ? load(piece.frame + c) : Floats{};
                const Floats spread = piece.frame ? load(piece.frame + page.columns + c) : splat(1.0f);
                for (int i = 0, r = piece.first; i < piece.count; ++i, ++r) {
                    const uint8_t* pair = page.pair(r, at);
                    if (v == 0) prefetch(pair, page.ahead);
                    const Words words = load_codes<Bits>(pair, v) >> (r % 2 * 16);
                    const Floats number = unshifted_codes<Bits>(words, v) * unshift<Bits>(v) * scales[r] + zeros[r];
                    store(tile + i * page.columns + c, number * spread + offset);
                }
            }
        }
    }
    return tile_rows(tile, piece.count, page.columns);
}

// Decodes a whole page of columns, with a row for each channel.
template <int Bits> PlainRows<float> unpack_columns(const Piece& piece, float* tile) {
    const PackedRows page(piece);
    for (int first = 0; first < page.rows; first += kLanes) {
        for (int column = 0, scale = first; column < page.columns; column += page.group, scale += page.rows) {
            const Floats scales = load(page.scales + scale), zeros = load(page.zeros + scale);
            for (int i = 0, r = first; i < kLanes; ++i, ++r) {
                for (int at = column; at < column + page.group; at += kCodeBlock) {
                    KVFOLD_UNROLL
                    for (int v = 0; v < kBlockVectors; ++v) {
                        const Words words = load_codes<Bits>(page.pair(r, at), v) >> (r % 2 * 16);
                        store(tile + r * page.columns + at + v * kLanes,
                              unshifted_codes<Bits>(words, v) * unshift<Bits>(v) * scales[i] + zeros[i]);
                    }
                }
            }
        }
    }
    return tile_rows(tile, page.rows, page.columns);
}

} // namespace
} // namespace kvfold
