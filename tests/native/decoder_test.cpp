// Checks a decoder of random layers on every kernel, against scalar arithmetic in float64.
#include <complex>
#include <map>

#include "decoder/decoder.hpp"
#include "support.hpp"

namespace {

using Vector = std::vector<double>;

constexpr int kWidth = 32, kHeadDim = 16, kQueryHeads = 2, kMlpWidth = 48, kVocabulary = 37, kLayers = 2;

// Owns the memory that the decoder's structs borrow, each part in an allocation of its own.
struct Model {
    std::deque<Memory> matrices;
    std::deque<std::vector<float>> vectors;
    std::map<const uint8_t*, Vector> values;

    const float* vector(int size) {
        std::vector<float>& made = vectors.emplace_back(size);
        for (float& element : made) element = between(500, 1500) / 999.0f;
        return made.data();
    }

    Weights weights(int outputs, int inputs, bool has_bias = false) {
        const Kind kind = plain_kind();
        Memory& memory = matrices.emplace_back(size_t(outputs) * inputs * bits_of(kind) / 8);
        for (size_t i = 0; i < memory.size(); i += bits_of(kind) / 8)
            values[memory.data()].push_back(put_number(&memory[i], kind, -2));
        return {memory.data(), kind, outputs, inputs, has_bias ? vector(outputs) : nullptr};
    }

    RmsNorm norm(int size) { return {vector(size), size, 1e-5f, float(between(0, 1))}; }
    std::optional<RmsNorm> maybe_norm(int size) { return between(0, 1) ? std::optional(norm(size)) : std::nullopt; }

    FeedForward mlp() {
        const Activation activation{between(0, 1)};
        const int experts = one_of({0, 0, 3, 18});
        if (!experts)
            return Mlp{weights(kMlpWidth, kWidth), weights(kMlpWidth, kWidth), weights(kWidth, kMlpWidth), activation};
        return Experts{.router = weights(experts, kWidth),
                       .gate_up = weights(experts * 2 * kMlpWidth, kWidth),
                       .down = weights(experts * kWidth, kMlpWidth),
                       .activation = activation,
                       .top_k = between(1, 3),
                       .renormalises = between(0, 1) == 1};
    }

    DecoderLayer layer() {
        return {.attention_norm = norm(kWidth),
                .query = weights(kQueryHeads * kHeadDim, kWidth, between(0, 1)),
                .key = weights(kHeadDim, kWidth, between(0, 1)),
                .value = weights(kHeadDim, kWidth),
                .output = weights(kWidth, kQueryHeads * kHeadDim),
                .query_norm = maybe_norm(kHeadDim),
                .key_norm = maybe_norm(kHeadDim),
                .rope = between(-1, 0),
                .attention_scale = 1,
                .attention_output_norm = maybe_norm(kWidth),
                .mlp_norm = norm(kWidth),
                .mlp = mlp(),
                .mlp_output_norm = maybe_norm(kWidth),
                .residual_scale = 0.5f};
    }

    // With a count, only that many outputs from `first` on.
    Vector times(const Weights& weights, const Vector& input, int first = 0, std::optional<int> count = {}) const {
        Vector result;
        for (int output = first; output < first + count.value_or(weights.outputs); ++output)
            result.push_back(std::inner_product(input.begin(), input.end(),
                                                &values.at(weights.data)[output * weights.inputs],
                                                weights.bias ? double{weights.bias[output]} : 0.0));
        return result;
    }
};

Vector normalised(const std::optional<RmsNorm>& norm, Vector input) {
    for (size_t first = 0; norm && first < input.size(); first += norm->size) {
        double* part = &input[first];
        const double rms =
            std::sqrt(std::inner_product(part, part + norm->size, part, 0.0) / norm->size + norm->epsilon);
        for (int i = 0; i < norm->size; ++i) part[i] *= (double{norm->offset} + norm->weight[i]) / rms;
    }
    return input;
}

Vector rotated(const Rope& rope, int64_t position, Vector heads) {
    for (size_t first = 0; first < heads.size(); first += kHeadDim)
        for (int i = 0; i < rope.count; ++i) {
            const auto turned = std::complex(heads[first + i], heads[first + rope.count + i]) *
                                std::polar(double{rope.scale}, double(position) * rope.inverse_frequencies[i]);
            heads[first + i] = turned.real(), heads[first + rope.count + i] = turned.imag();
        }
    return heads;
}

// Stands for attention, which has tests of its own. It depends on all three inputs of one token.
template <class T> void mix(const T* queries, const T* keys, const T* values, T* output) {
    for (int i = 0; i < kQueryHeads * kHeadDim; ++i) output[i] = queries[i] - keys[i % kHeadDim] + values[i % kHeadDim];
}

Vector gated(Activation activation, const Vector& gate, Vector up) {
    for (int i = 0; const double x : gate)
        up[i++] *= activation == Activation::silu
                       ? x / (1 + std::exp(-x))
                       : x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    return up;
}

Vector run_mlp(const Model& model, const Mlp& mlp, const Vector& input) {
    return model.times(mlp.down, gated(mlp.activation, model.times(mlp.gate, input), model.times(mlp.up, input)));
}

Vector run_mlp(const Model& model, const Experts& experts, const Vector& input) {
    std::vector<std::pair<double, int>> ranked;
    for (const double logit : model.times(experts.router, input)) ranked.emplace_back(std::exp(logit), ranked.size());
    std::sort(ranked.rbegin(), ranked.rend());
    if (experts.renormalises) ranked.resize(experts.top_k);
    double total = 0;
    for (const auto& entry : ranked) total += entry.first;
    Vector sum(kWidth);
    for (const auto& [weight, expert] : std::span(ranked).first(experts.top_k)) {
        const auto half = [&, first = 2 * expert](int index) {
            return model.times(experts.gate_up, input, (first + index) * kMlpWidth, kMlpWidth);
        };
        const Vector output =
            model.times(experts.down, gated(experts.activation, half(0), half(1)), expert * kWidth, kWidth);
        for (int i = 0; i < kWidth; ++i) sum[i] += weight / total * output[i];
    }
    return sum;
}

Vector run_layer(const Model& model, const DecoderLayer& layer, const Rope& rope, int64_t position, Vector hidden) {
    const auto add = [&](const Vector& update) {
        for (int i = 0; i < kWidth; ++i) hidden[i] += update[i] * layer.residual_scale;
    };
    Vector input = normalised(layer.attention_norm, hidden);
    Vector queries = normalised(layer.query_norm, model.times(layer.query, input));
    Vector keys = normalised(layer.key_norm, model.times(layer.key, input));
    if (layer.rope == 0) queries = rotated(rope, position, queries), keys = rotated(rope, position, keys);
    mix(queries.data(), keys.data(), model.times(layer.value, input).data(), queries.data());
    add(normalised(layer.attention_output_norm, model.times(layer.output, queries)));
    input = normalised(layer.mlp_norm, hidden);
    add(normalised(layer.mlp_output_norm,
                   std::visit([&](auto& mlp) { return run_mlp(model, mlp, input); }, layer.mlp)));
    return hidden;
}

} // namespace

void check_decoder(int seed) {
    generator.seed(seed);
    Model model;
    const Embedding embedding{model.weights(kVocabulary, kWidth), 2, 1.5f};
    std::vector<DecoderLayer> layers;
    for (int i = 0; i < kLayers; ++i) layers.push_back(model.layer());
    const RmsNorm final_norm = model.norm(kWidth);
    const LmHead head{model.weights(kVocabulary, kWidth), 2, seed % 2 ? 3.0f : 0.0f};
    const int pairs = one_of({3, 8}), rows = between(1, 3), chunk = seed ? one_of({1, 5, 40}) : 800;
    const Rope rope{model.vector(pairs), pairs, 1.25f};

    std::vector<int64_t> ids, positions, output_tokens;
    Vector expected;
    for (int token = 0; token < rows + chunk; ++token) {
        ids.push_back(between(0, kVocabulary - 1)), positions.push_back(between(0, 50));
        if (token && between(0, 2) == 0) continue;
        output_tokens.push_back(token);
        const double* row = &model.values[embedding.table.data][ids.back() * kWidth];
        Vector hidden(row, row + kWidth);
        for (double& element : hidden) element *= embedding.lookup_scale * embedding.input_scale;
        for (const DecoderLayer& layer : layers) hidden = run_layer(model, layer, rope, positions.back(), hidden);
        for (const double logit : model.times(head.weights, normalised(final_norm, hidden)))
            expected.push_back(head.softcap ? std::tanh(logit / head.divisor / head.softcap) * head.softcap
                                            : logit / head.divisor);
    }
    const auto segment = [](int rows, int tokens) {
        const auto attend = [=](int, const float* queries, const float* keys, const float* values, float* output) {
            for (int token = 0, width = kQueryHeads * kHeadDim; token < rows * tokens; ++token)
                mix(queries + token * width, keys + token * kHeadDim, values + token * kHeadDim,
                    output + token * width);
        };
        return Segment{.rows = rows, .tokens = tokens, .attend = attend};
    };
    for (const std::string& kernel : float_kernel_names()) {
        std::vector<float> logits(expected.size(), NAN);
        Decoder(find_kernel(kernel), embedding, layers, final_norm, kHeadDim)
            .forward({.segments = {segment(rows, 1), segment(1, chunk)},
                      .token_ids = ids.data(),
                      .positions = positions.data(),
                      .ropes = {rope},
                      .output_tokens = output_tokens,
                      .head = &head,
                      .output = logits.data(),
                      .threads = seed % 4 ? seed % 4 : 16});
        const auto is_close = [](float actual, double wanted) { return std::abs(actual - wanted) < 2e-4; };
        record(std::equal(logits.begin(), logits.end(), expected.begin(), is_close),
               "a decoder with seed " + std::to_string(seed) + " on " + kernel);
    }
}
