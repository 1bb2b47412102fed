// What the dense and the sparse driver share: a piece of work, and its running softmax.
#pragma once

#include <cfloat>

#include "attention/attention.hpp"

namespace kvfold {

inline const uint8_t* address(const Tensor& tensor, int row, int head, int token) {
    return tensor.data + row * tensor.strides[0] + head * tensor.strides[1] + token * tensor.strides[2];
}

// Appends the new tokens [begin, end).
inline void list_new(const Format& format, int64_t stride, const uint8_t* first, int begin, int end,
                     std::vector<Piece>& pieces) {
    for (int token = begin; token < end; token += kPieceTokens)
        pieces.push_back({.data = first,
                          .format = &format,
                          .stride = stride,
                          .first = token,
                          .count = std::min(kPieceTokens, end - token)});
}

struct AttentionMetadata::Work {
    const Sequence* sequence;
    size_t head; // in the tables
    int kv_head;
    int first_token, tokens; // among the sequence's new ones
    int queries;
    int begin, end;        // of the keys
    int parts;             // how many consecutive works share these queries
    int part = 0;          // which of those it is
    int skipped_heads = 0; // of the KV head's group, before those whose queries these are
    int dilation = 1;
    bool is_decode = false; // then each query's own key is left to `attend_to_self`
    TopTokens* top_tokens = nullptr;

    // Reading a key costs about as much as serving four queries with it.
    int64_t cost() const { return int64_t{end - begin} * (queries + 4) / 4; }
};

struct AttentionMetadata::Partial {
    float *weighted, *peak, *total;

    static size_t floats(int queries, int width) { return (size_t(queries) * (width + 2) + 15) / 16 * 16; }
    Partial(float* memory, int queries, int width)
        : weighted(memory), peak(memory + size_t(queries) * width), total(peak + queries) {}

    Partial from(int query, int width) const {
        Partial rest = *this;
        rest.weighted += size_t(query) * width, rest.peak += query, rest.total += query;
        return rest;
    }

    void clear(int queries, int width) const {
        std::fill_n(weighted, size_t(queries) * width, 0.0f);
        // Finite, so that a block in which a query sees nothing does not give inf - inf.
        std::fill_n(peak, queries, -FLT_MAX);
        std::fill_n(total, queries, 0.0f);
    }
};

} // namespace kvfold
