// Runs the steps that turn a coded page into a tile, with a row for each channel and SIMD lanes along the tokens.
#pragma once

#include "plain.hpp"

namespace kvfold {
namespace {

KVFOLD_INLINE float to_float(Half half) {
#if defined(KVFOLD_AVX512) || defined(KVFOLD_AVX2)
    return _cvtsh_ss(half.bits);
#else
    Half all[kLanes];
    for (Half& own : all) own = half;
    return load(all)[0];
#endif
}

// Up to 16 numbers, chosen by the low four bits of each lane.
struct Levels {
    static constexpr int kVectors = kMostLevels / kLanes;
    Floats vectors[kVectors];

    KVFOLD_INLINE Floats at(Words codes) const {
#if defined(KVFOLD_AVX512)
        return _mm512_permutexvar_ps((__m512i)codes, vectors[0]);
#elif defined(KVFOLD_AVX2)
        return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vectors[0], (__m256i)codes),
                                _mm256_permutevar8x32_ps(vectors[1], (__m256i)codes), (__m256)(codes << 28));
#elif defined(KVFOLD_NEON)
        const uint8x16x4_t table{
            {(uint8x16_t)vectors[0], (uint8x16_t)vectors[1], (uint8x16_t)vectors[2], (uint8x16_t)vectors[3]}};
        return (Floats)vqtbl4q_u8(table, (uint8x16_t)((codes & 15) * 0x04040404 + 0x03020100));
#else
        Floats found;
        for (int lane = 0; lane < kLanes; ++lane) found[lane] = vectors[codes[lane] / 4 % 4][codes[lane] % 4];
        return found;
#endif
    }
};

class Decoder {
  public:
    // `tiles` has room for two of kCodedTileFloats.
    Decoder(const Piece& piece, float* tiles)
        : piece_(piece), program_(*piece.program), tokens_(piece.format->tokens), tile_(tiles),
          spare_(tiles + kCodedTileFloats) {}

    // The tile. `spare` is then free.
    const float* run() {
        for (const Step* step = program_.begin; step < program_.end; ++step) {
            switch (step->op) {
            case Op::codes:
                with_vectors(step->tokens, [&](auto n, int t) { codes<n.value>(*step, t); });
                break;
            case Op::halves:
                halves(*step);
                break;
            case Op::scale_rows:
                scale_rows(*step);
                break;
            case Op::scale_tokens:
                with_vectors(step->tokens, [&](auto n, int t) { scale_tokens<n.value>(*step, t); });
                break;
            case Op::outliers:
                outliers(*step);
                break;
            case Op::exact_tokens:
                exact_tokens(*step);
                break;
            case Op::add_product:
                add_product(*step);
                break;
            case Op::project:
                project(*step);
                break;
            case Op::rotate:
                with_vectors(tokens_, [&](auto n, int t) { rotate<n.value>(*step, t); });
                break;
            }
        }
        return tile_;
    }

    float* spare() const { return spare_; }

  private:
    template <class Body> static KVFOLD_INLINE void with_vectors(int tokens, Body&& body) {
        for_runs<4>(tokens / kLanes, [&](auto count, int first) { body(count, first * kLanes); });
    }

    const Half* halves_at(int32_t operand) const {
        return reinterpret_cast<const Half*>(Space(operand & 3) == Space::page ? piece_.data : piece_.header) +
               (operand >> 2);
    }
    const float* floats_at(int32_t operand) const { return program_.book + (operand >> 2); }
    KVFOLD_INLINE float number(int32_t operand, int index, float otherwise) const {
        if (operand < 0) return otherwise;
        return Space(operand & 3) == Space::book ? floats_at(operand)[index] : to_float(halves_at(operand)[index]);
    }
    float* row(int index) const { return tile_ + index * tokens_; }

    template <int Vectors> void codes(const Step& step, int token) {
        const uint8_t* words = reinterpret_cast<const uint8_t*>(halves_at(step.source)) + 4 * token;
        const intptr_t ahead = piece_.ahead - piece_.data, stride = 4 * step.tokens;
        const uint32_t bits = step.count, mask = (1u << bits) - 1;
        float* to = row(step.row) + step.token + token;
        for (int r = 0; r < step.rows; ++r, to += tokens_) {
            const uint32_t bit = step.first + r * bits, shift = bit % 32;
            const uint8_t* from = words + bit / 32 * stride;
            const float scale = number(step.scale, r, 1), zero = number(step.zero, r, 0);
            Words codes[Vectors] = {};
            if (bits) {
                KVFOLD_UNROLL
                for (int v = 0; v < Vectors; ++v) codes[v] = read<Words>(from + 4 * v * kLanes) >> shift;
            }
            if (shift + bits > 32) {
                KVFOLD_UNROLL
                for (int v = 0; v < Vectors; ++v)
                    codes[v] |= read<Words>(from + stride + 4 * v * kLanes) << (32 - shift);
            }
            if (shift < bits)
                for (int line = 0; line < 4 * Vectors * kLanes; line += 64) prefetch(from + line, ahead);
            if (step.table >= 0) {
                // The table repeats its levels to fill all 16, so higher bits need no mask.
                Levels levels;
                KVFOLD_UNROLL
                for (int v = 0; v < Levels::kVectors; ++v)
                    levels.vectors[v] = load(floats_at(step.table) + v * kLanes) * scale + zero;
                KVFOLD_UNROLL
                for (int v = 0; v < Vectors; ++v) store(to + v * kLanes, levels.at(codes[v]));
            } else {
                KVFOLD_UNROLL
                for (int v = 0; v < Vectors; ++v)
                    store(to + v * kLanes, to_floats((Ints)(codes[v] & mask)) * scale + zero);
            }
        }
    }

    void halves(const Step& step) {
        const Half* from = halves_at(step.source);
        for (int i = 0; i < step.rows * tokens_; i += kLanes) {
            prefetch(from + i, piece_.ahead - piece_.data);
            store(row(step.row) + i, load(from + i));
        }
    }

    void scale_rows(const Step& step) {
        for (int r = 0; r < step.rows; ++r) {
            const float scale = number(step.scale, r, 1), zero = number(step.zero, r, 0);
            float* to = row(step.row + r) + step.token;
            for (int t = 0; t < step.tokens; t += kLanes) store(to + t, load(to + t) * scale + zero);
        }
    }

    template <int Vectors> void scale_tokens(const Step& step, int token) {
        Floats scales[Vectors], zeros[Vectors] = {};
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            scales[v] = load(halves_at(step.scale) + token + v * kLanes);
            if (step.zero >= 0) zeros[v] = load(halves_at(step.zero) + token + v * kLanes);
        }
        float* to = row(step.row) + step.token + token;
        for (int r = 0; r < step.rows; ++r, to += tokens_) {
            const float offset = number(step.table, r, 0);
            KVFOLD_UNROLL
            for (int v = 0; v < Vectors; ++v)
                store(to + v * kLanes, load(to + v * kLanes) * scales[v] + (zeros[v] + offset));
        }
    }

    // What a page says of its own places is never trusted.
    void outliers(const Step& step) {
        const Half *bounds = halves_at(step.table), *places = halves_at(step.source), *numbers = halves_at(step.scale);
        for (int i = bounds[0].bits, end = smaller(bounds[1].bits, step.count); i < end; ++i)
            if (places[i].bits < step.rows * tokens_) row(step.row)[places[i].bits] = to_float(numbers[i]);
    }

    void exact_tokens(const Step& step) {
        for (int i = 0; i < step.count; ++i) {
            const int token = halves_at(step.table)[i].bits;
            for (int r = 0; token < tokens_ && r < step.rows; ++r)
                row(step.row + r)[token] = to_float(halves_at(step.source)[i * step.rows + r]);
        }
    }

    void add_product(const Step& step) {
        for (int i = 0; i < step.rows * step.count; i += kLanes) store(spare_ + i, load(halves_at(step.table) + i));
        const PlainRows<Half> right{reinterpret_cast<const uint8_t*>(halves_at(step.source)), 2 * tokens_, step.count,
                                    tokens_, piece_.ahead - piece_.data};
        mix_plain<false>({spare_, step.count}, step.rows, right, {row(step.row), tokens_}, true);
    }

    void project(const Step& step) {
        mix_plain<false>({const_cast<float*>(floats_at(step.table)), step.count}, step.rows,
                         tile_rows(tile_, step.count, tokens_), {spare_ + step.row * tokens_, tokens_}, false);
        float* const result = spare_;
        spare_ = tile_, tile_ = result;
    }

    // By each token's place in the page. Queries are turned back by the page's own position instead.
    template <int Vectors> void rotate(const Step& step, int token) {
        const float* angles = floats_at(step.table) + token;
        for (int pair = 0; pair < step.count; ++pair, angles += 2 * tokens_) {
            float* first = row(step.first ? 2 * pair : pair) + token;
            float* second = first + (step.first ? 1 : step.count) * tokens_;
            KVFOLD_UNROLL
            for (int t = 0; t < Vectors * kLanes; t += kLanes) {
                const Floats x = load(first + t), y = load(second + t);
                const Floats cos = load(angles + t), sin = load(angles + tokens_ + t);
                store(first + t, x * cos - y * sin), store(second + t, y * cos + x * sin);
            }
        }
    }

    const Piece& piece_;
    const Program& program_;
    const int tokens_;
    float *tile_, *spare_;
};

// What a query must be to meet keys that lack the rotation to their page's first position.
KVFOLD_INLINE void turn_back(const Step& step, const float* turn, const float* query, int width, float* to) {
    const int pairs = step.count;
    for (int c = 2 * pairs; c < width; ++c) to[c] = query[c];
    if (step.first || pairs % kLanes) {
        const int stride = step.first ? 2 : 1, gap = step.first ? 1 : pairs;
        for (int i = 0, c = 0; i < pairs; ++i, c += stride) {
            to[c] = query[c] * turn[i] + query[c + gap] * turn[pairs + i];
            to[c + gap] = query[c + gap] * turn[i] - query[c] * turn[pairs + i];
        }
        return;
    }
    for (int c = 0; c < pairs; c += kLanes) {
        const Floats x = load(query + c), y = load(query + pairs + c), cos = load(turn + c),
                     sin = load(turn + pairs + c);
        store(to + c, x * cos + y * sin), store(to + pairs + c, y * cos - x * sin);
    }
}

void score_coded(const Task& task, const Piece& piece, const Matrix queries, const Matrix scores) {
    Decoder decoder(piece, task.tiles);
    const int width = task.key_width, tokens = piece.format->tokens;
    const PlainRows<float> keys = tile_rows(decoder.run(), width, tokens);
    alignas(64) float whole[kMostQueries][kMaxPageTokens];
    for (int first = 0; first < task.query_count; first += kMostQueries) {
        const int count = smaller(kMostQueries, task.query_count - first);
        Matrix own = queries.from(first, 0);
        if (piece.frame) {
            for (int q = 0; q < count; ++q)
                turn_back(piece.program->end[-1], piece.frame, own.row(q), width, decoder.spare() + q * width);
            own = {decoder.spare(), width};
        }
        if (piece.count == tokens) {
            mix_plain<false>(own, count, keys, scores.from(first, 0), false);
            continue;
        }
        mix_plain<false>(own, count, keys, {whole[0], kMaxPageTokens}, false);
        for (int q = 0; q < count; ++q)
            __builtin_memcpy(scores.row(first + q), whole[q] + piece.first, sizeof(float) * piece.count);
    }
}

void gather_coded(const Task& task, const Piece& piece, const Matrix weights, const Matrix out) {
    Decoder decoder(piece, task.tiles);
    const int width = task.value_width, tokens = piece.format->tokens;
    const int first = piece.first, count = piece.count;
    const float* tile = decoder.run();
    if (count < tokens || task.query_count > 2 * kMostQueries) {
        const float* rows =
            reinterpret_cast<const float*>(transpose_rows(tile_rows(tile, width, tokens), decoder.spare()).data);
        return mix_plain<false>(weights, task.query_count, tile_rows(rows + first * width, count, width), out, true);
    }
    const Matrix sums{decoder.spare(), width};
    dot_plain(weights, task.query_count, tile_rows(tile, width, tokens), sums);
    for (int q = 0; q < task.query_count; ++q)
        for (int c = 0; c < width; c += kLanes) store(out.row(q) + c, load(out.row(q) + c) + load(sums.row(q) + c));
}

} // namespace
} // namespace kvfold
