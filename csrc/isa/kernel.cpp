// Tiled attention with a running softmax, for one task. Compiled once for each instruction set.
#include "isa/activations.hpp"
#include "isa/checksum.hpp"
#include "isa/coded.hpp"
#include "isa/packed.hpp"
#include "isa/products.hpp"
#include "isa/summaries.hpp"

namespace kvfold {
namespace {

template <class Body> KVFOLD_INLINE void with_plain_rows(const Piece& piece, Body&& body) {
    const uint8_t* data = piece.data + piece.first * piece.stride;
    const intptr_t ahead = reinterpret_cast<intptr_t>(piece.ahead) - reinterpret_cast<intptr_t>(data);
    const int width = piece.format->width;
    if (piece.format->kind == Kind::float32) body(PlainRows<float>{data, piece.stride, piece.count, width, ahead});
    else if (piece.format->kind == Kind::float16) body(PlainRows<Half>{data, piece.stride, piece.count, width, ahead});
    else body(PlainRows<BrainHalf>{data, piece.stride, piece.count, width, ahead});
}

// A place among the keys or the values, which need not be cut into pieces at the same tokens.
struct Cursor {
    const Piece* piece;
    int used;

    // Moves on by up to `most` tokens of one piece, and returns those.
    KVFOLD_INLINE Piece take(int most) {
        Piece part = *piece;
        part.first += used, part.count = smaller(part.count - used, most);
        if ((used += part.count) == piece->count) ++piece, used = 0;
        return part;
    }
};

int query_width(const Task& task) { return task.key_width + (task.is_latent ? task.value_width : 0); }

void load_queries(const Task& task) {
    const Format format{task.query_kind, 0, 1, query_width(task), 0};
    for (int q = 0; q < task.query_count; ++q) {
        const uint8_t* data = task.queries[q].data;
        const Piece query{
            .data = data, .ahead = data, .frame = nullptr, .format = &format, .stride = 0, .first = 0, .count = 1};
        with_plain_rows(query, [&](const auto& rows) {
            for (int c = 0; c < rows.width; c += kLanes)
                store(task.scaled_queries + q * rows.width + c, load(rows.row(0) + c) * task.scale);
        });
    }
}

// A page of columns yields all its tokens' scores, of which a range that starts or ends inside it wants only some.
void score_part_of_page(const Task& task, const Piece& piece, const Matrix queries, const Matrix scores) {
    const PackedRows page(piece);
    alignas(64) float whole[kMostQueries][kMaxPageTokens];
    for (int first = 0; first < task.query_count; first += kMostQueries) {
        const int count = smaller(kMostQueries, task.query_count - first);
        PackedMixer mixer(queries.from(first, 0), {whole[0], kMaxPageTokens}, count);
        mixer.queue(page, 0, page.rows, 0, 0, false);
        mixer.run();
        for (int q = 0; q < count; ++q)
            __builtin_memcpy(scores.row(first + q), whole[q] + piece.first, sizeof(float) * piece.count);
    }
}

// May write up to kScoreSlack scores past the piece's own, which the next piece overwrites.
void score_rows(const Task& task, const Piece& piece, const Matrix queries, const Matrix scores) {
    const auto score = [&](const auto& rows) {
        if ((task.step_queries ? task.step_queries : task.query_count) <= kFewRows)
            dot_plain(queries, task.query_count, rows, scores);
        else mix_plain<false>(queries, task.query_count, transpose_rows(rows, task.tiles), scores, Output::replace);
    };
    if (piece.format->kind != Kind::rows) return with_plain_rows(piece, score);
    with_bits(piece.format->bits, [&](auto bits) {
        score(unpack_rows<decltype(bits)::value>(piece, task.tiles + kPieceTokens * piece.format->width));
    });
}

// Scores as many of the next keys as fit in a block, moves `keys` past them, and returns their number. Plain rows fill
// the block to its end, so that it does not matter where their pieces are cut.
int score_block(const Task& task, Cursor& keys, const Matrix scores) {
    const Matrix queries{task.scaled_queries, query_width(task)};
    PackedMixer mixer(queries, scores, task.query_count);
    int count = 0;
    while (keys.piece < task.keys + task.key_pieces && count < kBlockTokens) {
        const Format& format = *keys.piece->format;
        if (format.kind > Kind::bfloat16 && count + keys.piece->count > kBlockTokens) break;
        const Piece piece = keys.take(kBlockTokens - count);
        if (format.kind == Kind::coded) score_coded(task, piece, queries, scores.from(0, count));
        else if (format.kind != Kind::columns) score_rows(task, piece, queries, scores.from(0, count));
        else if (piece.count < format.tokens) score_part_of_page(task, piece, queries, scores.from(0, count));
        else mixer.queue(PackedRows(piece), 0, format.width, 0, count, false);
        count += piece.count;
    }
    mixer.run();
    return count;
}

// Which of the keys [first, first + count) a query sees, counted from `first`.
struct Visible {
    int begin, end;

    Visible(const Query& query, int first, int count)
        : begin(smaller(larger(query.begin - first, 0), count)), end(larger(smaller(query.end - first, count), begin)) {
    }

    KVFOLD_INLINE Floats or_else(int t, Floats numbers, Floats hidden) const {
        return (Words)(lane_numbers() + (t - begin)) < uint32_t(end - begin) ? numbers : hidden;
    }
};

// Hides all but every `dilation`th of the keys up to `last`, which is counted from the first score.
void dilate(float* scores, int count, int last, int dilation) {
    int hidden = 0;
    for (int seen = (last % dilation + dilation) % dilation; hidden < count; hidden = seen + 1, seen += dilation)
        for (int t = hidden; t < smaller(seen, count); ++t) scores[t] = -kInfinity;
}

KVFOLD_INLINE void add_biases(const Task& task, float* scores, int first, int count) {
    const int done = first - task.first_key, biased = smaller(count, task.bias_count - done);
    int t = 0;
    for (; t + kLanes <= biased; t += kLanes) store(scores + t, load(scores + t) + load(task.biases + done + t));
    for (; t < biased; ++t) scores[t] += task.biases[done + t];
}

// Turns one query's scores for keys [first, first + count) into weights, and rescales what it has gathered.
KVFOLD_INLINE void update_softmax(const Task& task, int q, float* scores, int first, int count) {
    const int padded = round_up(count, 2 * kLanes);
    const Visible visible(task.queries[q], first, count);
    cap_scores(task.softcap, scores, count);
    if (task.biases) add_biases(task, scores, first, count);
    if (task.dilation > 1) dilate(scores, count, task.queries[q].end - 1 - first, task.dilation);
    if (visible.begin > 0 || visible.end < padded)
        for (int t = visible.begin > 0 ? 0 : visible.end / kLanes * kLanes; t < padded; t += kLanes)
            store(scores + t, visible.or_else(t, load(scores + t), splat(-kInfinity)));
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

void add_latent_scores(const Task& task, Cursor& values, const Matrix scores, int count) {
    const Matrix queries{task.scaled_queries + task.key_width, query_width(task)},
        more = scores.from(task.query_count, 0);
    for (int done = 0; done < count;) {
        const Piece piece = values.take(count - done);
        score_rows(task, piece, queries, more.from(0, done));
        done += piece.count;
    }
    for (int q = 0; q < task.query_count; ++q)
        for (int t = 0; t < count; t += kLanes)
            store(scores.row(q) + t, load(scores.row(q) + t) + load(more.row(q) + t));
}

void gather_values(const Task& task, Cursor& values, const Matrix weights, int count) {
    const Matrix out{task.weighted, task.value_width}, plain_sums{task.block_sums, task.value_width};
    PackedMixer mixer(weights, out, task.query_count);
    Output output = Output::replace;
    for (int done = 0; done < count;) {
        const Piece piece = values.take(count - done);
        const Matrix piece_weights = weights.from(0, done);
        if (piece.format->kind == Kind::rows) {
            mixer.queue(PackedRows(piece), piece.first, piece.first + piece.count, done, 0, true);
        } else if (piece.format->kind == Kind::coded) {
            gather_coded(task, piece, piece_weights, out);
        } else {
            with_plain_rows(piece, [&](const auto& rows) {
                if (task.query_count <= kFewRows)
                    mix_plain<true>(piece_weights, task.query_count, rows, plain_sums, output);
                else mix_plain<false>(piece_weights, task.query_count, copy_rows(rows, task.tiles), plain_sums, output);
            });
            output = Output::resume;
        }
        done += piece.count;
    }
    mixer.run();
    for (int i = 0; output == Output::resume && i < task.query_count * task.value_width; i += kLanes)
        store(task.weighted + i, load(task.weighted + i) + load(task.block_sums + i));
}

void sum_logits(const Task& task, const Matrix scores, int count, float* logits) {
    for (int t = 0; t < count; t += kLanes) {
        Floats sum{};
        for (int q = 0; q < task.query_count; ++q) sum += load(scores.row(q) + t);
        store(logits + t, sum);
    }
}

template <Reduction Kind> void reduce_block(const Task& task, const Matrix scores, int first, int count) {
    alignas(64) float block[kBlockTokens] = {};
    for (int q = 0; q < task.query_count; ++q) {
        const Visible visible(task.queries[q], first, count);
        const float log_sum_exp = task.log_sum_exp[q];
        float* query_scores = scores.row(q);
        cap_scores(task.softcap, query_scores, count);
        for (int t = visible.begin / kLanes * kLanes; t < visible.end; t += kLanes) {
            // A key that has been packed since the query saw it can score above the log-sum-exp.
            const Floats gap = log_sum_exp - load(query_scores + t);
            const Floats weight =
                Kind == Reduction::votes ? (gap < 0 ? splat(1) : Floats{}) : exp_negative(-max(gap, Floats{}));
            const Floats seen = visible.or_else(t, weight, Floats{});
            store(block + t, Kind == Reduction::max ? max(load(block + t), seen) : load(block + t) + seen);
        }
    }
    float* key_scores = task.key_scores + first;
    for (int t = 0; t < count; ++t)
        key_scores[t] = Kind != Reduction::max     ? key_scores[t] + block[t]
                        : key_scores[t] > block[t] ? key_scores[t]
                                                   : block[t];
}

void score_keys(const Task& task, const Matrix scores) {
    Cursor keys{task.keys, 0}, values{task.values, 0};
    for (int first = task.first_key, count; keys.piece < task.keys + task.key_pieces; first += count) {
        count = score_block(task, keys, scores);
        if (task.is_latent) add_latent_scores(task, values, scores, count);
        if (task.reduction == Reduction::sum) reduce_block<Reduction::sum>(task, scores, first, count);
        else if (task.reduction == Reduction::max) reduce_block<Reduction::max>(task, scores, first, count);
        else reduce_block<Reduction::votes>(task, scores, first, count);
    }
}

// Leaves out the leading queries that see no key from `first` on. They come in the order of their tokens, which in a
// blend lie far apart. Enough stay that the arithmetic is the same as for all of them.
void drop_finished_queries(Task& task, int first) {
    if (task.step_queries || task.key_logits) return;
    int done = 0;
    while (task.query_count - done > kFewRows + 1 && task.queries[done].end <= first) ++done;
    task.queries += done, task.query_count -= done, task.peak += done, task.total += done;
    task.scaled_queries += done * query_width(task), task.weighted += done * task.value_width;
}

void attend(const Task& whole) {
    Task task = whole;
    load_queries(task);
    const Matrix scores{task.scores + kScoreSlack, kScoreStride};
    if (task.key_scores) return score_keys(task, scores);

    Cursor keys{task.keys, 0}, values{task.values, 0};
    for (int first = task.first_key; keys.piece < task.keys + task.key_pieces;) {
        drop_finished_queries(task, first);
        const int count = score_block(task, keys, scores);
        if (Cursor same = values; task.is_latent) add_latent_scores(task, same, scores, count);
        if (task.key_logits) sum_logits(task, scores, count, task.key_logits + first - task.first_key);
        for (int q = 0; q < task.query_count; ++q) update_softmax(task, q, scores.row(q), first, count);
        gather_values(task, values, scores, count);
        first += count;
    }
}

void unpack(const Piece& piece, float* tiles, float* rows) {
    const Format& format = *piece.format;
    if (format.kind <= Kind::bfloat16)
        return with_plain_rows(piece, [&](const auto& plain) { copy_rows(plain, rows); });
    with_bits(format.bits, [&](auto bits) {
        constexpr int kBits = decltype(bits)::value;
        if (format.kind == Kind::rows) return void(unpack_rows<kBits>(piece, rows));
        const auto page = transpose_rows(unpack_columns<kBits>(piece, tiles), tiles + kMaxPageTokens * format.width);
        __builtin_memcpy(rows, page.row(piece.first), sizeof(float) * piece.count * format.width);
    });
}

} // namespace

extern const Kernel KVFOLD_KERNEL;
const Kernel KVFOLD_KERNEL{.attend = attend,
                           .unpack = unpack,
                           .scan_sketches = scan_sketches,
                           .scan_boxes = scan_boxes,
                           .add_weights = add_weights,
                           .multiply = multiply,
                           .apply_gate = apply_gate,
                           .apply_softcap = apply_softcap,
                           .widen = widen,
                           .narrow = narrow,
                           .are_intact = are_intact,
                           .weights = nullptr};

} // namespace kvfold
