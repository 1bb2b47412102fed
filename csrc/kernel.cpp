// Tiled attention with a running softmax, for one task. Compiled once for each instruction set.
#include "packed.hpp"

namespace kvfold {
namespace {

// With more queries than this, copying plain rows into a tile pays for itself.
constexpr int kFewQueries = 12;

template <class Body> KVFOLD_INLINE void with_plain_rows(const Piece& piece, Body&& body) {
    const uint8_t* data = piece.data + piece.first * piece.stride;
    const intptr_t ahead = reinterpret_cast<intptr_t>(piece.ahead) - reinterpret_cast<intptr_t>(data);
    const int width = piece.format.width;
    if (piece.format.kind == Kind::float32) body(PlainRows<float>{data, piece.stride, piece.count, width, ahead});
    else if (piece.format.kind == Kind::float16) body(PlainRows<Half>{data, piece.stride, piece.count, width, ahead});
    else body(PlainRows<BrainHalf>{data, piece.stride, piece.count, width, ahead});
}

void load_queries(const Task& task) {
    for (int q = 0; q < task.query_count; ++q) {
        const uint8_t* data = task.queries[q].data;
        const Piece query{data, data, nullptr, {task.query_kind, 0, 1, task.key_width, 0}, 0, 0, 1};
        with_plain_rows(query, [&](const auto& rows) {
            for (int c = 0; c < rows.width; c += kLanes)
                store(task.scaled_queries + q * rows.width + c, load(rows.row(0) + c) * task.scale);
        });
    }
}

void score_columns(const Task& task, const Piece& piece, const Matrix queries, const Matrix scores) {
    const PackedRows page(piece);
    if (piece.count == page.columns) return mix_packed(queries, task.query_count, page, 0, page.rows, scores, false);
    alignas(64) float whole[kMostQueries][kMaxPageTokens];
    for (int first = 0; first < task.query_count; first += kMostQueries) {
        const int count = smaller(kMostQueries, task.query_count - first);
        mix_packed(queries.from(first, 0), count, page, 0, page.rows, {whole[0], kMaxPageTokens}, false);
        for (int q = 0; q < count; ++q)
            __builtin_memcpy(scores.row(first + q), whole[q] + piece.first, sizeof(float) * piece.count);
    }
}

// May write up to kScoreSlack scores past the piece's own, which the next piece overwrites.
void score(const Task& task, const Piece& piece, const Matrix scores) {
    const Matrix queries{task.scaled_queries, task.key_width};
    const auto score_rows = [&](const auto& rows) {
        if (task.query_count <= kFewQueries) dot_plain(queries, task.query_count, rows, scores);
        else mix_plain<false>(queries, task.query_count, transpose_rows(rows, task.tiles), scores, false);
    };
    if (piece.format.kind == Kind::columns) score_columns(task, piece, queries, scores);
    else if (piece.format.kind != Kind::rows) with_plain_rows(piece, score_rows);
    else
        with_bits(piece.format.bits, [&](auto bits) {
            score_rows(unpack_rows<decltype(bits)::value>(piece, task.tiles + kPieceTokens * task.key_width));
        });
}

// Turns one query's scores for keys [first, first + count) into weights, and rescales what it has gathered.
KVFOLD_INLINE void update_softmax(const Task& task, int q, float* scores, int first, int count) {
    const int padded = round_up(count, 2 * kLanes);
    const int begin = smaller(larger(task.queries[q].begin - first, 0), count);
    const int end = larger(smaller(task.queries[q].end - first, count), begin);
    if (task.softcap > 0) {
        const float cap = task.softcap, inverse = 1.0f / cap;
        for (int t = 0; t < count; t += kLanes) store(scores + t, tanh(load(scores + t) * inverse) * cap);
    }
    if (begin > 0 || end < padded) {
        for (int t = begin > 0 ? 0 : end / kLanes * kLanes; t < padded; t += kLanes) {
            const auto visible = (Words)(lane_numbers() + (t - begin)) < uint32_t(end - begin);
            store(scores + t, visible ? load(scores + t) : splat(-kInfinity));
        }
    }
    const Floats old_peak = splat(task.peak[q]);
    Floats peak = old_peak, other = old_peak;
    for (int t = 0; t < padded; t += 2 * kLanes) {
        peak = max(load(scores + t), peak);
        other = max(load(scores + t + kLanes), other);
    }
    peak = reduce<Max>(max(peak, other));
    Floats total{};
    for (int t = 0; t < count; t += kLanes) {
        const Floats weight = exp_negative(load(scores + t) - peak);
        store(scores + t, weight);
        total += weight;
    }
    if (peak[0] > old_peak[0]) {
        const Floats decay = exp_negative(old_peak - peak);
        float* weighted = task.weighted + q * task.value_width;
        for (int c = 0; c < task.value_width; c += kLanes) store(weighted + c, load(weighted + c) * decay);
        task.total[q] *= decay[0];
        task.peak[q] = peak[0];
    }
    task.total[q] += reduce<Sum>(total)[0];
}

void gather_values(const Task& task, const Piece& piece, const Matrix weights) {
    const Matrix out{task.weighted, task.value_width};
    if (piece.format.kind == Kind::rows)
        return mix_packed(weights, task.query_count, PackedRows(piece), piece.first, piece.first + piece.count, out,
                          true);
    with_plain_rows(piece, [&](const auto& rows) {
        if (task.query_count <= kFewQueries) mix_plain<true>(weights, task.query_count, rows, out, true);
        else mix_plain<false>(weights, task.query_count, copy_rows(rows, task.tiles), out, true);
    });
}

} // namespace

void KVFOLD_KERNEL(const Task& task) {
    load_queries(task);
    for (int q = 0; q < task.query_count; ++q) {
        // Finite, so that a block in which a query sees nothing does not give inf - inf.
        task.peak[q] = -__FLT_MAX__;
        task.total[q] = 0;
    }
    __builtin_memset(task.weighted, 0, sizeof(float) * task.query_count * task.value_width);

    const Matrix scores{task.scores + kScoreSlack, kScoreStride};
    const Piece* keys = task.keys;
    const Piece* const last_keys = keys + task.key_pieces;
    const Piece* values = task.values;
    int values_used = 0; // of the current piece: keys and values need not be cut at the same tokens
    for (int first = task.first_key; keys < last_keys;) {
        int count = 0;
        for (; keys < last_keys && count + keys->count <= kBlockTokens; count += keys++->count)
            score(task, *keys, scores.from(0, count));
        for (int q = 0; q < task.query_count; ++q) update_softmax(task, q, scores.row(q), first, count);
        for (int done = 0; done < count;) {
            Piece part = *values;
            part.first += values_used;
            part.count = smaller(part.count - values_used, count - done);
            gather_values(task, part, scores.from(0, done));
            done += part.count;
            values_used += part.count;
            if (values_used == values->count) ++values, values_used = 0;
        }
        first += count;
    }
}

} // namespace kvfold
