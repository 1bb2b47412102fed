// Chooses the scales and codes of a tile of weights. Each lane works on one output by itself.
#pragma once

#include "isa/integer_products.hpp"

namespace kvfold {
namespace {

struct Grid {
    Floats scale, offset; // a weight is scale * code - offset
};

// Some inputs of kLanes outputs.
struct Columns {
    float* first;
    const float* importance; // of each input's error
    int count;

    KVFOLD_INLINE Floats operator[](int input) const { return load(first + input * kTileOutputs); }
};

KVFOLD_INLINE Floats clamp(Floats x, float low, float high) { return -max(-max(x, splat(low)), splat(-high)); }
KVFOLD_INLINE Floats inverse_or_zero(Floats x) { return max_magnitude(Floats{}, x) > 1e-30f ? 1.0f / x : Floats{}; }

// Tries several ranges. For each, it rounds, and then fits the grid to those codes by weighted least squares.
Grid fit_with_offset(const Columns columns, int top) {
    Floats low = columns[0], high = low, sum{};
    float total = 0;
    for (int i = 0; i < columns.count; ++i) {
        low = -max(-low, -columns[i]), high = max(high, columns[i]), total += columns.importance[i];
        sum += columns[i] * columns.importance[i];
    }
    const Floats mean = sum / total, middle = (low + high) * 0.5f;
    Grid best{Floats{}, -mean};
    Floats most_explained{};
    const auto try_grid = [&](Floats inverse, Floats zero_code) {
        Floats code_sum{}, code_squares{}, products{};
        for (int i = 0; i < columns.count; ++i) {
            const Floats code = clamp(round_nearest(columns[i] * inverse + zero_code), 0, top);
            const Floats weighted = code * columns.importance[i];
            code_sum += weighted, code_squares += weighted * code, products += weighted * columns[i];
        }
        const Floats covariance = products - code_sum * mean, variance = code_squares - code_sum * code_sum / total;
        const Floats scale = variance > 1e-4f * total ? covariance / variance : Floats{};
        const auto is_better = covariance * scale > most_explained;
        best = {is_better ? scale : best.scale, is_better ? scale * code_sum / total - mean : best.offset};
        most_explained = max(most_explained, covariance * scale);
    };
    for (const float stretch : {-0.6f, -0.2f, 0.2f, 0.6f, 1.0f})
        for (const float shift : {-0.3f, 0.0f, 0.3f}) {
            const Floats inverse = inverse_or_zero(high - low) * (top + stretch);
            try_grid(inverse, top * 0.5f + shift - middle * inverse);
        }
    try_grid(inverse_or_zero(best.scale), best.offset * inverse_or_zero(best.scale));
    return best;
}

// The same for codes from -half to half - 1, around zero. The scale may be negative.
Floats fit_symmetric(const Columns columns, int half) {
    Floats extreme{}, best{}, most_explained{};
    for (int i = 0; i < columns.count; ++i)
        extreme = columns[i] * columns[i] > extreme * extreme ? columns[i] : extreme;
    for (int step = -4; step <= 2; ++step) {
        const Floats inverse = inverse_or_zero(extreme) * -(half + 0.3f * step);
        Floats code_squares{}, products{};
        for (int i = 0; i < columns.count; ++i) {
            const Floats code = clamp(round_nearest(columns[i] * inverse), -half, half - 1);
            code_squares += code * code * columns.importance[i], products += code * columns[i] * columns.importance[i];
        }
        const Floats scale = products * inverse_or_zero(code_squares);
        best = products * scale > most_explained ? scale : best;
        most_explained = max(most_explained, products * scale);
    }
    return best;
}

// Each returns what it has stored.
KVFOLD_INLINE Floats store_halves(uint8_t* target, Floats values) {
    store_shorts(target, to_halves(values));
    return load(reinterpret_cast<const Half*>(target));
}

KVFOLD_INLINE Floats store_multiples(uint8_t* target, Floats values, Floats factor) {
    const Floats multiples = clamp(round_nearest(values * inverse_or_zero(factor)), -127, 127);
    for (int lane = 0; lane < kLanes; ++lane) target[lane] = uint8_t(int(multiples[lane]));
    return multiples * factor;
}

class TileQuantizer {
  public:
    explicit TileQuantizer(const TileSource& source)
        : source_(source), format_(source.format), bits_(code_bits(format_)),
          parts_(format_ == WeightFormat::q6_k ? 2 : 1), is_symmetric_(parts_ == 2 || !has_nested_scales(format_)) {}

    void run() {
        const int groups = source_.inputs / kGroupInputs;
        for (int group = 0; group < groups; ++group) {
            if (has_nested_scales(format_) && group % kSuperGroups == 0)
                store_factors(group, smaller(kSuperGroups, groups - group));
            uint32_t quads[kQuads][kTileOutputs] = {};
            for (int vector = 0; vector < kTileVectors; ++vector)
                for (int part = 0; part < parts_; ++part) round_part(group, part, vector, quads);
            store_codes(bits_, quads, source_.tile + group_offset(format_, group) + kHeaderBytes);
        }
    }

  private:
    const float* feedback_row(int input) const { return source_.feedback + int64_t{input} * source_.block; }

    Grid fit(int group, int part, int vector) const {
        const int count = kGroupInputs / parts_, first = group * kGroupInputs + part * count;
        float importance[kGroupInputs];
        for (int i = 0; i < count; ++i) {
            const float spread = source_.feedback ? feedback_row(first + i)[(first + i) % source_.block] : 1;
            importance[i] = 1 / (spread * spread);
        }
        const Columns columns{source_.weights + first * kTileOutputs + vector * kLanes, importance, count};
        return is_symmetric_ ? Grid{fit_symmetric(columns, 1 << (bits_ - 1)), Floats{}}
                             : fit_with_offset(columns, (1 << bits_) - 1);
    }

    void store_factors(int first_group, int count) {
        // Feedback will yet change the later groups, which then need some room.
        const float levels = source_.feedback ? 108 : 127;
        for (int vector = 0; vector < kTileVectors; ++vector) {
            Grid peak{};
            for (int group = 0; group < count; ++group)
                for (int part = 0; part < parts_; ++part) {
                    const Grid grid = fitted_[group][part][vector] = fit(first_group + group, part, vector);
                    peak = {max_magnitude(peak.scale, grid.scale), max_magnitude(peak.offset, grid.offset)};
                }
            // A factor is often subnormal in float16, where it must not be rounded down.
            uint8_t* target = source_.tile + factors_offset(format_, first_group) + 2 * vector * kLanes;
            factors_[vector] = {store_halves(target, peak.scale / levels + 0x1p-25f),
                                store_halves(target + kHeaderBytes, peak.offset / levels + 0x1p-25f)};
        }
    }

    Grid store_grid(int group, int part, int vector) const {
        uint8_t* header = source_.tile + group_offset(format_, group);
        if (!has_nested_scales(format_))
            return {store_halves(header + 2 * vector * kLanes, fit(group, 0, vector).scale), Floats{}};
        const Grid wanted = source_.feedback ? fit(group, part, vector) : fitted_[group % kSuperGroups][part][vector];
        const Floats scale =
            store_multiples(header + part * kTileOutputs + vector * kLanes, wanted.scale, factors_[vector].scale);
        if (is_symmetric_) return {scale, Floats{}};
        // The grid's middle stays where it was, although its scale has been rounded.
        const Floats offset = wanted.offset + (scale - wanted.scale) * (((1 << bits_) - 1) * 0.5f);
        return {scale, store_multiples(header + kTileOutputs + vector * kLanes, offset, factors_[vector].offset)};
    }

    void round_part(int group, int part, int vector, uint32_t (&quads)[kQuads][kTileOutputs]) const {
        const Grid grid = store_grid(group, part, vector);
        const Floats inverse = inverse_or_zero(grid.scale);
        const int least = is_symmetric_ ? -(1 << (bits_ - 1)) : 0, count = kGroupInputs / parts_;
        float* const weights = source_.weights + vector * kLanes;
        const int first = group * kGroupInputs + part * count;
        Floats errors[kGroupInputs];
        for (int i = part * count; i < (part + 1) * count; ++i) {
            const int input = group * kGroupInputs + i;
            const Floats weight = load(weights + input * kTileOutputs);
            const Floats code = clamp(round_nearest((weight + grid.offset) * inverse), least, least + (1 << bits_) - 1);
            const Words byte = (Words)(__builtin_convertvector(code, Ints) - (bits_ == 8 ? 0 : least)) & 0xff;
            uint32_t* quad = quads[i / 4] + vector * kLanes;
            store(quad, read<Words>(quad) | byte << i % 4 * 8);
            if (!source_.feedback) continue;
            const Floats error = weight - (code * grid.scale - grid.offset);
            errors[input - first] = error / feedback_row(input)[input % source_.block];
            for (int later = input + 1; later < first + count; ++later)
                spread_errors<1>(weights, errors + (input - first), input, 1, later);
        }
        if (!source_.feedback) return;
        const int block_end = smaller((first / source_.block + 1) * source_.block, source_.inputs);
        for (int later = first + count; later < block_end; later += 8)
            spread_errors<8>(weights, errors, first, count, later);
    }

    // GPTQ (arXiv 2210.17323): `Width` inputs from `later` on make up for the errors of `count` from `first` on.
    template <int Width>
    KVFOLD_INLINE void spread_errors(float* weights, const Floats* errors, int first, int count, int later) const {
        Floats sums[Width] = {};
        const float* row = feedback_row(first) + later % source_.block;
        for (int i = 0; i < count; ++i, row += source_.block) {
            KVFOLD_UNROLL
            for (int j = 0; j < Width; ++j) sums[j] += errors[i] * row[j];
        }
        weights += later * kTileOutputs;
        KVFOLD_UNROLL
        for (int j = 0; j < Width; ++j) store(weights + j * kTileOutputs, load(weights + j * kTileOutputs) - sums[j]);
    }

    const TileSource source_;
    const WeightFormat format_;
    const int bits_, parts_;
    const bool is_symmetric_;
    Grid fitted_[kSuperGroups][2][kTileVectors], factors_[kTileVectors];
};

void quantize_tile(const TileSource& source) { TileQuantizer(source).run(); }

} // namespace
} // namespace kvfold
