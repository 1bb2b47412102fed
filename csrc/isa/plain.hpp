// Matrix products with rows of floating-point numbers.
#pragma once

#include "isa/simd.hpp"
#include "types.hpp"

namespace kvfold {
namespace {

constexpr int kBlockVectors = kCodeBlock / kLanes;
constexpr int kMostQueries = 6; // that one pass over a page serves

// How many blocks of columns fit in registers beside each other, for this many queries.
constexpr int most_blocks(int queries) {
    const int blocks = kAccumulators / (queries * kBlockVectors);
    return blocks >= 4 ? 4 : blocks >= 2 ? 2 : 1;
}

// A row of floats for each query.
struct Matrix {
    float* data;
    int stride;

    float* row(int index) const { return data + index * stride; }
    Matrix from(int index, int column) const { return {row(index) + column, stride}; }
};

template <class T> struct PlainRows {
    const uint8_t* data;
    int64_t stride;
    int count;
    int width;
    intptr_t ahead; // bytes from a row to the one to prefetch

    const T* row(int index) const { return reinterpret_cast<const T*>(data + index * stride); }
};

KVFOLD_INLINE PlainRows<float> tile_rows(const float* tile, int count, int width) {
    return {reinterpret_cast<const uint8_t*>(tile), int64_t{4} * width, count, width, 0};
}

KVFOLD_INLINE void prefetch(const void* base, intptr_t distance) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + distance), 0, 2);
}

KVFOLD_INLINE void cap_scores(float cap, float* scores, int count) {
    if (cap > 0) {
        const float inverse = 1.0f / cap;
        for (int t = 0; t < count; t += kLanes) store(scores + t, tanh(load(scores + t) * inverse) * cap);
    }
}

// What a weighted sum does with the numbers that its output holds.
enum class Output {
    replace,
    add,    // to the finished sum, so that they do not round its small terms away
    resume, // from them, which gives the same bits wherever a run of rows is cut
};

// Inlined among its many siblings, a strip would keep its sums in memory.
template <int Queries, int Vectors, bool Prefetch, class T>
__attribute__((noinline)) void mix_plain_strip(const Matrix weights, const PlainRows<T> rows, int column,
                                               const Matrix out, Output output) {
    Floats sums[Queries][Vectors];
    KVFOLD_UNROLL
    for (int q = 0; q < Queries; ++q) {
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v)
            sums[q][v] = output == Output::resume ? load(out.row(q) + column + v * kLanes) : Floats{};
    }
    int r = 0;
    do {
        const T* from = rows.row(r) + column;
        Floats numbers[Vectors];
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            numbers[v] = load(from + v * kLanes);
            if (Prefetch && v * kLanes * sizeof(T) % 64 == 0) prefetch(from + v * kLanes, rows.ahead);
        }
        KVFOLD_UNROLL
        for (int q = 0; q < Queries; ++q) {
            const Floats weight = splat(weights.row(q)[r]);
            KVFOLD_UNROLL
            for (int v = 0; v < Vectors; ++v) sums[q][v] += weight * numbers[v];
        }
    } while (++r < rows.count);
    KVFOLD_UNROLL
    for (int q = 0; q < Queries; ++q) {
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            float* to = out.row(q) + column + v * kLanes;
            store(to, output == Output::add ? load(to) + sums[q][v] : sums[q][v]);
        }
    }
}

// out[q] = (or +=) the sum over r of weights[q][r] * rows[r].
template <bool Prefetch, class T>
void mix_plain(const Matrix weights, int queries, const PlainRows<T>& rows, const Matrix out, Output output) {
    for_runs<kMostQueries>(queries, [&](auto run, int q) {
        constexpr int kQueries = decltype(run)::value;
        for_runs<most_blocks(kQueries)>(rows.width / kCodeBlock, [&](auto blocks, int block) {
            mix_plain_strip<kQueries, decltype(blocks)::value * kBlockVectors, Prefetch>(
                weights.from(q, 0), rows, block * kCodeBlock, out.from(q, 0), output);
        });
    });
}

template <int Queries, class T> void dot_plain_run(const Matrix queries, const PlainRows<T> rows, const Matrix out) {
    for (int first = 0; first < rows.count; first += kLanes) {
        Floats quarters[Queries][kLanes / 4];
        for (int part = 0; part < kLanes / 4; ++part) {
            const T* from[4];
            KVFOLD_UNROLL
            for (int r = 0; r < 4; ++r) from[r] = rows.row(smaller(first + 4 * part + r, rows.count - 1));
            Floats sums[Queries][4] = {};
            int c = 0;
            do {
                KVFOLD_UNROLL
                for (int r = 0; r < 4; ++r) {
                    const Floats numbers = load(from[r] + c);
                    if (kLanes * sizeof(T) >= 64 || c * sizeof(T) % 64 == 0) prefetch(from[r] + c, rows.ahead);
                    KVFOLD_UNROLL
                    for (int q = 0; q < Queries; ++q) sums[q][r] += load(queries.row(q) + c) * numbers;
                }
            } while ((c += kLanes) < rows.width);
            KVFOLD_UNROLL
            for (int q = 0; q < Queries; ++q) quarters[q][part] = fold<Sum, 4>(sums[q]);
        }
        KVFOLD_UNROLL
        for (int q = 0; q < Queries; ++q) store(out.row(q) + first, fold<Sum, kLanes / 4>(quarters[q]));
    }
}

// out[q][r] = queries[q] . rows[r]. It writes whole vectors, and so up to kLanes - 1 numbers too many.
template <class T> void dot_plain(const Matrix queries, int count, const PlainRows<T>& rows, const Matrix out) {
    for_runs<smaller(4, kAccumulators / 4)>(
        count, [&](auto run, int q) { dot_plain_run<decltype(run)::value>(queries.from(q, 0), rows, out.from(q, 0)); });
}

template <class T> PlainRows<float> copy_rows(const PlainRows<T>& rows, float* tile) {
    for (int r = 0; r < rows.count; ++r) {
        for (int c = 0; c < rows.width; c += kLanes) {
            prefetch(rows.row(r) + c, rows.ahead);
            store(tile + r * rows.width + c, load(rows.row(r) + c));
        }
    }
    return tile_rows(tile, rows.count, rows.width);
}

// The last row is repeated to fill a block of columns.
template <class T> PlainRows<float> transpose_rows(const PlainRows<T>& rows, float* tile) {
    const int columns = round_up(rows.count, kCodeBlock);
    for (int first = 0; first < columns; first += kLanes) {
        for (int c = 0; c < rows.width; c += kLanes) {
            Floats square[kLanes];
            KVFOLD_UNROLL
            for (int r = 0; r < kLanes; ++r) {
                const T* from = rows.row(smaller(first + r, rows.count - 1)) + c;
                prefetch(from, rows.ahead);
                square[r] = load(from);
            }
            transpose(square);
            KVFOLD_UNROLL
            for (int r = 0; r < kLanes; ++r) store(tile + (c + r) * columns + first, square[r]);
        }
    }
    return tile_rows(tile, rows.width, columns);
}

} // namespace
} // namespace kvfold
