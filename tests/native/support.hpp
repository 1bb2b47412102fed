// Random pages and tensors, with the numbers that they stand for.
//
// It writes pages by the layout in docs/architecture.md, each in an allocation of its own so that AddressSanitizer
// sees any read past one, and fills unused slots with ones, which are NaN in every floating-point format.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <random>

#include "attention/attention.hpp"
#include "isa/dispatch.hpp"

using namespace kvfold;

using Memory = std::vector<uint8_t>;
using Rows = std::vector<std::vector<double>>;

inline std::mt19937 generator;

inline int between(int low, int high) { return low + int(generator() % (high - low + 1)); }
template <class T> T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
}
inline int bits_of(Kind kind) { return kind == Kind::float32 ? 32 : 16; }
inline Kind plain_kind() { return Kind{between(0, 2)}; }

// Stores a random number of about 2^exponent that every type holds exactly, and returns it.
inline double put_number(uint8_t* to, Kind kind, int exponent, bool may_be_negative = true) {
    const int sign = may_be_negative ? between(0, 1) : 0, power = exponent - between(0, 2), fraction = between(0, 127);
    const float number = std::ldexp((sign ? -1 : 1) * (1 + fraction / 128.0f), power);
    const uint16_t half = kind == Kind::float16 ? sign << 15 | (power + 15) << 10 | fraction << 3
                                                : sign << 15 | (power + 127) << 7 | fraction;
    if (kind == Kind::float32) std::memcpy(to, &number, 4);
    else std::memcpy(to, &half, 2);
    return number;
}

// The keys, or the values, of all heads, with the numbers that its pages stand for.
struct Side {
    int width;
    bool are_keys;
    std::deque<Memory> memory = {};
    std::vector<Slab> slabs = {};
    std::vector<int32_t> table = {};
    std::vector<Span> spans = {};
    std::vector<Rows> heads = {};

    static constexpr int kSpans = 3;

    // Fills tokens [first, last) of a new page, and returns its id.
    int32_t add_page(const Format& format, int first, int last, Rows& tokens) {
        const bool by_channel = format.kind == Kind::columns, packed = by_channel || format.kind == Kind::rows;
        const int rows = by_channel ? width : format.tokens, columns = by_channel ? format.tokens : width;
        const int scales = packed ? rows * columns / format.group : 0, bits = format.bits;
        Memory& page = memory.emplace_back(rows * columns * bits / 8 + 4 * scales, 0xff);
        Rows numbers(rows, std::vector<double>(columns));
        for (int r = by_channel ? 0 : first; r < (by_channel ? rows : last); ++r) {
            double scale = 0, zero = 0;
            for (int c = 0; c < columns; ++c) {
                if (!packed) {
                    numbers[r][c] = put_number(&page[(r * columns + c) * bits / 8], format.kind, 0);
                    continue;
                }
                if (c % format.group == 0) {
                    const int index = c / format.group * rows + r;
                    scale = put_number(&page[2 * index], Kind::float16, 1 - bits, false);
                    zero = put_number(&page[2 * (scales + index)], Kind::float16, -1);
                }
                const int code = between(0, (1 << bits) - 1), shift = c % 16 / bits * bits;
                const int word = (r / 2 * columns + c / 16 * 16) * bits / 16 + c % 16 % bits;
                page[4 * scales + 4 * word + r % 2 * 2 + shift / 8] ^= ((1 << bits) - 1 - code) << shift % 8;
                numbers[r][c] = code * scale + zero;
            }
        }
        for (int t = first; t < last; ++t) {
            tokens.emplace_back();
            for (int c = 0; c < width; ++c) tokens.back().push_back(by_channel ? numbers[c][t] : numbers[t][c]);
        }
        slabs.push_back({page.data(), 1, int64_t(page.size()), format});
        return int32_t(slabs.size() - 1) << kSlotBits;
    }

    Format random_format(int tokens, bool framed) const {
        const int bits = one_of({2, 4, 4, 8}), choice = framed ? 1 : tokens % 16 ? 0 : between(0, are_keys ? 3 : 1);
        const Kind kind = plain_kind();
        if (choice == 0) return {kind, bits_of(kind), tokens, width, 0};
        if (choice > 1) return {Kind::columns, bits, tokens, width, tokens};
        const int group = one_of({16, 32, 64, width});
        return {Kind::rows, bits, tokens, width, width % group ? width : group};
    }

    void add_head(int length) {
        Rows& head = heads.emplace_back();
        for (int i = 0; i < kSpans; ++i) {
            const int count = i == kSpans - 1 ? length : between(0, length), tokens = one_of({16, 32, 64, 64, 99, 128});
            length -= count;
            Rows frame;
            const bool framed = are_keys && tokens % 16 == 0 && between(0, 3) == 0;
            const int32_t frame_page = framed ? add_page({Kind::float32, 32, 2, width, 0}, 0, 2, frame) : -1;
            const Span span{int32_t(table.size()), between(0, 1) * between(0, tokens - 1), count, frame_page};
            for (int done = -span.first; count > 0 && done < count; done += tokens)
                table.push_back(
                    add_page(random_format(tokens, framed), std::max(-done, 0), std::min(tokens, count - done), head));
            for (size_t t = head.size() - count; framed && t < head.size(); ++t)
                for (int c = 0; c < width; ++c) head[t][c] = head[t][c] * frame[1][c] + frame[0][c];
            spans.push_back(span);
        }
    }

    PageSpans tables() const { return {slabs, table, spans, kSpans, width, are_keys}; }
};

// Laid out as models do it, with tokens outside heads.
struct Input {
    Memory memory;
    std::vector<double> numbers;
    Tensor tensor;

    Input(Kind kind, int rows, int heads, int tokens, int width) : numbers(size_t(rows) * heads * tokens * width) {
        const int64_t size = bits_of(kind) / 8, head = width * size;
        memory.resize(numbers.size() * size);
        for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = put_number(&memory[i * size], kind, 0);
        tensor = {memory.data(), kind, {rows, heads, tokens, width}, {tokens * heads * head, head, heads * head}};
    }

    std::vector<double> at(int row, int head, int token) const {
        const double* first = &numbers[((row * tensor.shape[2] + token) * tensor.shape[1] + head) * tensor.shape[3]];
        return {first, first + tensor.shape[3]};
    }
};

// Those of `kernel_names` that differ in more than how they multiply integers.
inline std::vector<std::string> float_kernel_names() {
    std::vector<std::string> names;
    for (const std::string& name : kernel_names())
        if (names.empty() || find_kernel(name).attend != find_kernel(names.back()).attend) names.push_back(name);
    return names;
}

inline int passed = 0, failed = 0;

inline void record(bool ok, const std::string& what) {
    ++(ok ? passed : failed);
    if (!ok) std::printf("FAILED: %s\n", what.c_str());
}

// Defined in the other test files, and called from kernel_test.cpp.
void check_coded_and_latent(int seed);
void check_linear(int seed);
void check_decoder(int seed);
void check_gguf_blocks(int seed);
void check_quantizer(int seed);
void check_experts(int seed);
void check_balance();
void check_files_and_selection(int seed);
