// Runs the steps that turn a coded page into a tile, with a row for each channel and SIMD lanes along the tokens.
#pragma once

#include "isa/plain.hpp"

namespace kvfold {
namespace {

KVFOLD_INLINE float to_float(Half half) {
#if defined(KVFOLD_AVX512) || defined(KVFOLD_AVX2)
    return _cvtsh_ss(half.bits);
#else
    Half all[kLanes];
    for (Half& lane : all) lane = half;
    return load(all)[0];
#endif
}

// Up to 16 numbers, chosen by the low four bits of each lane.
struct Levels {
    static constexpr int kVectors = kMostLevels / kLanes;
    Floats vectors[kVectors];

    // For a table that repeats every 2^Bits levels. With AVX2, fewer take cheaper permutes.
    template <int Bits> KVFOLD_INLINE Floats at(Words codes) const {
#if defined(KVFOLD_AVX512)
        return _mm512_permutexvar_ps((__m512i)codes, vectors[0]);
#elif defined(KVFOLD_AVX2)
        if constexpr (Bits <= 2) return _mm256_permutevar_ps(vectors[0], (__m256i)codes);
        if constexpr (Bits == 3) return _mm256_permutevar8x32_ps(vectors[0], (__m256i)codes);
        return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vectors[0], (__m256i)codes),
                                _mm256_permutevar8x32_ps(vectors[1], (__m256i)codes), (__m256)(codes << 28));
#elif defined(KVFOLD_NEON)
        const uint8x16x4_t table{
            {(uint8x16_t)vectors[0], (uint8x16_t)vectors[1], (uint8x16_t)vectors[2], (uint8x16_t)vectors[3]}};
        return (Floats)vqtbl4q_u8(table, (uint8x16_t)((codes & 15) * 0x04040404 + 0x03020100));
#else
        Floats levels;
        for (int lane = 0; lane < kLanes; ++lane) levels[lane] = vectors[codes[lane] / 4 % 4][codes[lane] % 4];
        return levels;
#endif
    }
};

// A number for each row of a step, or one for all.
struct RowNumbers {
    const float* first;
    intptr_t step;

    KVFOLD_INLINE float operator[](int row) const { return first[row * step]; }
};

// What `scale_tokens` does to a strip of the tile.
template <int Vectors> struct TokenScales {
    Floats scales[Vectors], zeros[Vectors];
    RowNumbers offsets;

    KVFOLD_INLINE Floats of(Floats number, int row, int v) const {
        return number * scales[v] + (zeros[v] + offsets[row]);
    }
};

struct Unscaled {
    KVFOLD_INLINE Floats of(Floats number, int, int) const { return number; }
};

// Loops work on copies of what they need: for all that the compiler knows, a store to the tile changes any field.
class Decoder {
  public:
    // `tiles` has room for two of kCodedTileFloats.
    Decoder(const Piece& piece, float* tiles)
        : piece_(piece), program_(*piece.program), tokens_(piece.format->tokens), tile_(tiles),
          spare_(tiles + kCodedTileFloats) {}

    // Decodes the page and returns the tile. `spare` is then free.
    const float* run() {
        for (const Instruction* step = program_.begin; step < program_.end; ++step) {
            switch (step->op) {
            case Op::codes:
                step = run_codes(step) - 1;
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
    float* row(int index) const { return tile_ + index * tokens_; }

    // Returns an operand's number for each row, or `otherwise` if there is none. `room` takes converted float16s.
    KVFOLD_INLINE RowNumbers numbers(int32_t operand, int rows, const float& otherwise, float* room) const {
        if (operand < 0) return {&otherwise, 0};
        if (Space(operand & 3) == Space::book) return {floats_at(operand), 1};
        const Half* from = halves_at(operand);
        int r = 0;
        for (; r + kLanes <= rows; r += kLanes) store(room + r, load(from + r));
        for (; r < rows; ++r) room[r] = to_float(from[r]);
        for (r = 0; r < rows; r += 32) prefetch(from + r, ahead());
        return {room, 1};
    }
    intptr_t ahead() const { return piece_.ahead - piece_.data; }

    template <int Vectors> KVFOLD_INLINE TokenScales<Vectors> token_scales(const Instruction& step, int token) {
        TokenScales<Vectors> strip;
        KVFOLD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            const int at = token + v * kLanes;
            strip.scales[v] = load(halves_at(step.scale) + at);
            strip.zeros[v] = step.zero < 0 ? Floats{} : load(halves_at(step.zero) + at);
            prefetch(halves_at(step.scale) + at, ahead());
            if (step.zero >= 0) prefetch(halves_at(step.zero) + at, ahead());
        }
        strip.offsets = numbers(step.table, step.rows, kZero, spare_ + 2 * kMaxWidth);
        return strip;
    }

    // Runs the steps of codes that go on from row to row, and with them one that scales just those rows by token.
    // Returns the next step.
    const Instruction* run_codes(const Instruction* first) {
        const auto same_tokens = [first](const Instruction& step) {
            return step.token == first->token && step.tokens == first->tokens;
        };
        const Instruction* end = first;
        int next_row = first->row;
        for (; end < program_.end && end->op == Op::codes && same_tokens(*end) && end->row == next_row; ++end)
            next_row += end->rows;
        const bool is_scaled = end < program_.end && end->op == Op::scale_tokens && same_tokens(*end) &&
                               end->row == first->row && end->row + end->rows == next_row;
        with_vectors(first->tokens, [&](auto n, int token) {
            if (is_scaled) codes<n.value>(first, end, token, token_scales<n.value>(*end, token));
            else codes<n.value>(first, end, token, Unscaled{});
        });
        return end + is_scaled;
    }

    template <int Vectors, class Scales>
    __attribute__((noinline)) void codes(const Instruction* next, const Instruction* end, int token,
                                         const Scales given) {
        const Scales by_token = given;
        const intptr_t distance = ahead(), stride = 4 * next->tokens, row_floats = tokens_;
        float* to = row(next->row) + next->token + token;
        for (int done = 0; next < end; done += next++->rows) {
            const int rows = next->rows;
            const uint32_t bits = next->count;
            const RowNumbers scales = numbers(next->scale, rows, kOne, spare_),
                             zeros = numbers(next->zero, rows, kZero, spare_ + kMaxWidth);
            const uint8_t* from = reinterpret_cast<const uint8_t*>(halves_at(next->source)) + 4 * token +
                                  uint32_t(next->first) / 32 * stride;
            uint32_t shift = uint32_t(next->first) % 32;
            const auto each_row = [&](auto&& decoder_of) __attribute__((always_inline)) {
                for (int r = 0; r < rows; ++r, to += row_floats) {
                    Words codes[Vectors] = {};
                    const Words shifts = Words{} + shift;
                    if (bits) {
                        KVFOLD_UNROLL
                        for (int v = 0; v < Vectors; ++v) codes[v] = read<Words>(from + 4 * v * kLanes) >> shifts;
                    }
                    if ((shift += bits) >= 32) {
                        KVFOLD_UNROLL
                        for (int line = 0; line < 4 * Vectors * kLanes; line += 64) prefetch(from + line, distance);
                        from += stride;
                        if (shift -= 32) {
                            KVFOLD_UNROLL
                            for (int v = 0; v < Vectors; ++v)
                                codes[v] |= read<Words>(from + 4 * v * kLanes) << (32 - shifts);
                        }
                    }
                    const auto decode = decoder_of(scales[r], zeros[r]);
                    Floats decoded[Vectors];
                    KVFOLD_UNROLL
                    for (int v = 0; v < Vectors; ++v) decoded[v] = by_token.of(decode(codes[v]), done + r, v);
                    KVFOLD_UNROLL
                    for (int v = 0; v < Vectors; ++v) store(to + v * kLanes, decoded[v]);
                }
            };
            if (next->table < 0) {
                const Words mask = Words{} + ((1u << bits) - 1);
                each_row([mask](float scale, float zero) {
                    return [=](Words codes) { return to_floats((Ints)(codes & mask)) * scale + zero; };
                });
                continue;
            }
            // The table repeats its levels to fill all 16, so higher bits need no mask.
            const Levels table = read<Levels>(floats_at(next->table));
            const auto look_up = [&](auto most) __attribute__((always_inline)) {
                each_row([&table](float scale, float zero) {
                    Levels levels;
                    KVFOLD_UNROLL
                    for (int v = 0; v < Levels::kVectors; ++v) levels.vectors[v] = table.vectors[v] * scale + zero;
                    return [=](Words codes) { return levels.at<decltype(most)::value>(codes); };
                });
            };
#if defined(KVFOLD_AVX2) && !defined(KVFOLD_AVX512)
            if (bits <= 2) look_up(std::integral_constant<int, 2>{});
            else if (bits == 3) look_up(std::integral_constant<int, 3>{});
            else
#endif
                look_up(std::integral_constant<int, 4>{});
        }
    }

    void halves(const Instruction& step) {
        const Half* from = halves_at(step.source);
        for (int i = 0; i < step.rows * tokens_; i += kLanes) {
            prefetch(from + i, piece_.ahead - piece_.data);
            store(row(step.row) + i, load(from + i));
        }
    }

    void scale_rows(const Instruction step) {
        const RowNumbers scales = numbers(step.scale, step.rows, kOne, spare_),
                         zeros = numbers(step.zero, step.rows, kZero, spare_ + kMaxWidth);
        const intptr_t row_floats = tokens_;
        float* const first = row(step.row) + step.token;
        with_vectors(step.tokens, [&](auto n, int token) {
            float* to = first + token;
            for (int r = 0; r < step.rows; ++r, to += row_floats) {
                const float scale = scales[r], zero = zeros[r];
                KVFOLD_UNROLL
                for (int t = 0; t < n.value * kLanes; t += kLanes) store(to + t, load(to + t) * scale + zero);
            }
        });
    }

    template <int Vectors> void scale_tokens(const Instruction step, int token) {
        const TokenScales<Vectors> by_token = token_scales<Vectors>(step, token);
        const intptr_t row_floats = tokens_;
        float* to = row(step.row) + step.token + token;
        for (int r = 0; r < step.rows; ++r, to += row_floats) {
            KVFOLD_UNROLL
            for (int v = 0; v < Vectors; ++v) store(to + v * kLanes, by_token.of(load(to + v * kLanes), r, v));
        }
    }

    // The bounds and places come from the page, and so are never trusted.
    void outliers(const Instruction& step) {
        const Half *bounds = halves_at(step.table), *places = halves_at(step.source), *numbers = halves_at(step.scale);
        const int size = step.rows * tokens_, begin = bounds[0].bits, end = smaller(bounds[1].bits, step.count);
        float* const to = row(step.row);
        prefetch(bounds, ahead());
        for (int i = begin; i < end + 32; i += 32) prefetch(places + i, ahead()), prefetch(numbers + i, ahead());
        for (int i = begin; i < end; ++i)
            if (places[i].bits < size) to[places[i].bits] = to_float(numbers[i]);
    }

    void exact_tokens(const Instruction& step) {
        for (int i = 0; i < step.count; ++i) {
            const int token = halves_at(step.table)[i].bits;
            for (int r = 0; token < tokens_ && r < step.rows; ++r)
                row(step.row + r)[token] = to_float(halves_at(step.source)[i * step.rows + r]);
        }
    }

    void add_product(const Instruction step) {
        float *const left = spare_, *const first = row(step.row);
        const Half *given = halves_at(step.table), *right = halves_at(step.source);
        for (int i = 0; i < step.rows * step.count; i += kLanes) store(left + i, load(given + i));
        const intptr_t tokens = tokens_, distance = ahead();
        // The rank is low, so the right factor stays in registers while the tile goes by.
        for_runs<4>(step.count, [&](auto rank, int done) {
            for_runs<kAccumulators / 6>(tokens / kLanes, [&](auto n, int vector) {
                Floats factors[rank.value][n.value];
                KVFOLD_UNROLL
                for (int i = 0; i < rank.value * n.value; ++i) {
                    const Half* from = right + (done + i / n.value) * tokens + (vector + i % n.value) * kLanes;
                    factors[i / n.value][i % n.value] = load(from);
                    prefetch(from, distance);
                }
                float* to = first + vector * kLanes;
                const float* left_row = left + done;
                for (int r = step.rows, count = step.count; r > 0; --r, to += tokens, left_row += count) {
                    Floats sums[n.value];
                    KVFOLD_UNROLL
                    for (int v = 0; v < n.value; ++v) sums[v] = load(to + v * kLanes);
                    KVFOLD_UNROLL
                    for (int i = 0; i < rank.value * n.value; ++i)
                        sums[i % n.value] += left_row[i / n.value] * factors[i / n.value][i % n.value];
                    KVFOLD_UNROLL
                    for (int v = 0; v < n.value; ++v) store(to + v * kLanes, sums[v]);
                }
            });
        });
    }

    void project(const Instruction& step) {
        mix_plain<false>({const_cast<float*>(floats_at(step.table)), step.count}, step.rows,
                         tile_rows(tile_, step.count, tokens_), {spare_ + step.row * tokens_, tokens_},
                         Output::replace);
        float* const result = spare_;
        spare_ = tile_, tile_ = result;
    }

    // Rotates keys by their place in the page. Queries are turned back by the page's own position instead.
    template <int Vectors> void rotate(const Instruction step, int token) {
        const intptr_t tokens = tokens_, gap = (step.first ? 1 : step.count) * tokens;
        const float* angles = floats_at(step.table) + token;
        float* first = tile_ + token;
        for (int pair = 0; pair < step.count; ++pair, angles += 2 * tokens, first += (step.first ? 2 : 1) * tokens) {
            KVFOLD_UNROLL
            for (int t = 0; t < Vectors * kLanes; t += kLanes) {
                const Floats x = load(first + t), y = load(first + gap + t);
                const Floats cos = load(angles + t), sin = load(angles + tokens + t);
                store(first + t, x * cos - y * sin), store(first + gap + t, y * cos + x * sin);
            }
        }
    }

    static constexpr float kZero = 0, kOne = 1;

    const Piece& piece_;
    const Program& program_;
    const int tokens_;
    float *tile_, *spare_;
};

// Rotates a query back by the page's first position, which the page's decoded keys lack.
KVFOLD_INLINE void turn_back(const Instruction& step, const float* turn, const float* query, int width, float* to) {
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
        Matrix turned = queries.from(first, 0);
        if (piece.frame) {
            for (int q = 0; q < count; ++q)
                turn_back(piece.program->end[-1], piece.frame, turned.row(q), width, decoder.spare() + q * width);
            turned = {decoder.spare(), width};
        }
        if (piece.count == tokens) {
            mix_plain<false>(turned, count, keys, scores.from(first, 0), Output::replace);
            continue;
        }
        mix_plain<false>(turned, count, keys, {whole[0], kMaxPageTokens}, Output::replace);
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
        return mix_plain<false>(weights, task.query_count, tile_rows(rows + first * width, count, width), out,
                                Output::add);
    }
    const Matrix sums{decoder.spare(), width};
    dot_plain(weights, task.query_count, tile_rows(tile, width, tokens), sums);
    for (int q = 0; q < task.query_count; ++q)
        for (int c = 0; c < width; c += kLanes) store(out.row(q) + c, load(out.row(q) + c) + load(sums.row(q) + c));
}

} // namespace
} // namespace kvfold
