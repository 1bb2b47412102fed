#include "decoder/decoder.hpp"

#include <bit>
#include <cmath>
#include <mutex>

#include "weights/convert.hpp"

namespace kvfold {
namespace {

constexpr int kMlpTokens = 768; // at a time, which bounds the largest activations of a long prompt
constexpr int64_t kLeastTeamWeights = 1 << 15;

void normalise(const RmsNorm& norm, const float* input, float* result) {
    float sums[kCodeBlock] = {}, squares = 0;
    for (int i = 0; i < norm.size; i += kCodeBlock)
        for (int lane = 0; lane < kCodeBlock; ++lane) sums[lane] += input[i + lane] * input[i + lane];
    for (const float sum : sums) squares += sum;
    const float scale = 1 / std::sqrt(squares / float(norm.size) + norm.epsilon), offset = norm.offset;
    const float* weight = norm.weight;
    for (int i = 0, size = norm.size; i < size; ++i) result[i] = input[i] * scale * (offset + weight[i]);
}

void rotate(const float* cos_sin, int count, float* head) {
    for (int i = 0; i < count; ++i) {
        const float cos = cos_sin[i], sin = cos_sin[count + i], first = head[i], second = head[count + i];
        head[i] = first * cos - second * sin;
        head[count + i] = second * cos + first * sin;
    }
}

// Infinity if any element is not finite. Magnitudes are ordered as their bits are.
float largest_magnitude(const float* elements, int count) {
    int32_t peak = 0;
    for (int i = 0; i < count; ++i) peak = std::max(peak, std::bit_cast<int32_t>(elements[i]) & INT32_MAX);
    return std::bit_cast<float>(std::min(peak, std::bit_cast<int32_t>(float{INFINITY})));
}

void scale_by(float factor, float* elements, int64_t count) {
    for (int64_t i = 0; factor != 1 && i < count; ++i) elements[i] *= factor;
}

void require_size(const std::optional<RmsNorm>& norm, int size) {
    require(!norm || norm->size == size, "a norm does not fit its input");
}

} // namespace

// One call's activations, and the steps of a layer.
class Decoder::Forward {
  public:
    Forward(const Decoder& decoder, const DecoderStep& step, int tokens)
        : decoder_(decoder), kernel_(decoder.kernel_), step_(step), tokens_(tokens), width_(decoder.hidden_size()),
          head_dim_(decoder.head_dim_), query_heads_(decoder.query_heads()), kv_heads_(decoder.kv_heads()),
          hidden_(tokens, width_), normed_(tokens, width_), queries_(tokens, query_heads_ * head_dim_),
          keys_(tokens, kv_heads_ * head_dim_), values_(tokens, kv_heads_ * head_dim_),
          attended_(tokens, query_heads_ * head_dim_), log_sum_exp_(tokens, query_heads_) {}

    void run() {
        embed();
        compute_rotations();
        for (size_t index = 0; index < decoder_.layers_.size(); ++index) {
            const DecoderLayer& layer = decoder_.layers_[index];
            project_qkv(layer);
            int first_token = 0;
            for (const Segment& segment : step_.segments) {
                attend(segment, int(index), first_token);
                first_token += segment.rows * segment.tokens;
            }
            // No later layer needs the keys and values of the other tokens.
            if (index + 1 == decoder_.layers_.size() && step_.output_tokens) keep_only(*step_.output_tokens);
            for (int first = 0; first < tokens_; first += kMlpTokens)
                finish_layer(layer, first, std::min(kMlpTokens, tokens_ - first));
        }
        write_output();
    }

  private:
    template <class Body> void for_tokens(int count, Body&& body) const {
        run_each(count, width_, step_.threads, body);
    }

    void embed() {
        const Embedding& embedding = decoder_.embedding_;
        const Weights& table = embedding.table;
        for_tokens(tokens_, [&](int token) {
            if (step_.embeddings) {
                std::copy_n(step_.embeddings + int64_t{token} * width_, width_, hidden_[token]);
            } else {
                const int64_t id = step_.token_ids[token];
                if (id < 0 || id >= table.outputs) throw std::out_of_range("a token id is not in the vocabulary");
                widen_rows(kernel_, table, id, 1, hidden_[token]);
                scale_by(embedding.lookup_scale, hidden_[token], width_);
            }
            scale_by(embedding.input_scale, hidden_[token], width_);
        });
    }

    void compute_rotations() {
        for (const Rope& rope : step_.ropes) {
            const Activations& cos_sin = rotations_.emplace_back(tokens_, 2 * rope.count);
            for_tokens(tokens_, [&](int token) {
                for (int i = 0; i < rope.count; ++i) {
                    // Rounded to float32, as transformers does.
                    const float angle = float(step_.positions[token]) * rope.inverse_frequencies[i];
                    cos_sin[token][i] = std::cos(angle) * rope.scale;
                    cos_sin[token][rope.count + i] = std::sin(angle) * rope.scale;
                }
            });
        }
    }

    void project_qkv(const DecoderLayer& layer) {
        for_tokens(tokens_, [&](int token) { normalise(layer.attention_norm, hidden_[token], normed_[token]); });
        linear(kernel_, normed_[0], tokens_,
               {{layer.query, queries_[0]}, {layer.key, keys_[0]}, {layer.value, values_[0]}}, step_.threads);
        for_tokens(tokens_, [&](int token) {
            const auto prepare = [&](float* head, int heads, const std::optional<RmsNorm>& norm) {
                for (; heads--; head += head_dim_) {
                    if (norm) normalise(*norm, head, head);
                    if (layer.rope >= 0) rotate(rotations_[layer.rope][token], step_.ropes[layer.rope].count, head);
                }
            };
            prepare(queries_[token], query_heads_, layer.query_norm);
            prepare(keys_[token], kv_heads_, layer.key_norm);
        });
    }

    Tensor tensor_of(const Segment& segment, const float* first, int heads) const {
        const int64_t head_bytes = head_dim_ * int64_t{sizeof(float)};
        return {.data = reinterpret_cast<const uint8_t*>(first),
                .kind = Kind::float32,
                .shape = {segment.rows, heads, segment.tokens, head_dim_},
                .strides = {segment.tokens * heads * head_bytes, head_bytes, heads * head_bytes}};
    }

    void attend(const Segment& segment, int layer, int first) {
        if (segment.attend)
            return segment.attend(layer, queries_[first], keys_[first], values_[first], attended_[first]);
        for (const LayerGroup& group : segment.groups)
            if (const auto entry = std::find(group.layers.begin(), group.layers.end(), layer);
                entry != group.layers.end())
                return attend_in_group(segment, group, int(entry - group.layers.begin()), first);
        require(false, "a layer is in none of a segment's groups");
    }

    void attend_in_group(const Segment& segment, const LayerGroup& group, int layer_in_group, int first) {
        const DecoderLayer& layer = decoder_.layers_[group.layers[layer_in_group]];
        // Attention leaves padding as it finds it.
        for_tokens(segment.rows * segment.tokens, [&](int token) {
            std::fill_n(attended_[first + token], query_heads_ * head_dim_, 0.0f);
            std::fill_n(log_sum_exp_[first + token], query_heads_, -INFINITY);
        });
        group.metadata->run({.layer = layer_in_group,
                             .queries = tensor_of(segment, queries_[first], query_heads_),
                             .keys = tensor_of(segment, keys_[first], kv_heads_),
                             .values = tensor_of(segment, values_[first], kv_heads_),
                             .scale = layer.attention_scale,
                             .softcap = layer.attention_softcap,
                             .output = attended_[first],
                             .log_sum_exp = log_sum_exp_[first],
                             .threads = step_.threads});
        copy_new_kv(segment, group, layer_in_group, first);
    }

    // Copies to the group's arrays what its cache will store, and what scores the tokens.
    void copy_new_kv(const Segment& segment, const LayerGroup& group, int layer_in_group, int first) {
        // From [rows, tokens, heads, width] to this layer's part of [rows, layers, heads, tokens, width].
        const auto copy_heads = [&](const Activations& source, int64_t token, int heads, int width, float* target) {
            const int64_t first_head = (token / segment.tokens * int64_t(group.layers.size()) + layer_in_group) * heads;
            for (int head = 0; target && head < heads; ++head)
                std::copy_n(source[first + token] + head * width, width,
                            target + ((first_head + head) * segment.tokens + token % segment.tokens) * width);
        };
        const float scale = decoder_.layers_[group.layers[layer_in_group]].attention_scale;
        std::mutex peak_lock;
        const auto copy_range = [&](int64_t begin, int64_t end) {
            float least = INFINITY, greatest = 0;
            for (int64_t token = begin; token < end; ++token) {
                if (group.queries) scale_by(scale, queries_[first + token], query_heads_ * head_dim_);
                for (const float* vectors : {keys_[first + token], values_[first + token]})
                    for (int head = 0; head < kv_heads_; ++head) {
                        const float peak = largest_magnitude(vectors + head * head_dim_, head_dim_);
                        least = std::min(least, peak), greatest = std::max(greatest, peak);
                    }
                copy_heads(keys_, token, kv_heads_, head_dim_, group.keys);
                copy_heads(values_, token, kv_heads_, head_dim_, group.values);
                copy_heads(queries_, token, query_heads_, head_dim_, group.queries);
                copy_heads(log_sum_exp_, token, query_heads_, 1, group.log_sum_exp);
            }
            const std::lock_guard locked(peak_lock);
            group.peak_range[0] = std::min(group.peak_range[0], least);
            group.peak_range[1] = std::max(group.peak_range[1], greatest);
        };
        run_ranges(segment.rows * segment.tokens, 2 * kv_heads_ * head_dim_, step_.threads, copy_range);
    }

    void keep_only(const std::vector<int64_t>& tokens) {
        tokens_ = int(tokens.size());
        for (int place = 0; place < tokens_; ++place) {
            if (tokens[place] == place) continue;
            std::copy_n(hidden_[tokens[place]], width_, hidden_[place]);
            std::copy_n(attended_[tokens[place]], query_heads_ * head_dim_, attended_[place]);
        }
    }

    // Attention's output projection and the MLP, for `count` tokens from `first` on.
    void finish_layer(const DecoderLayer& layer, int first, int count) {
        const auto add_to_residual = [&](const std::optional<RmsNorm>& norm, int token) {
            float *update = normed_[token], *hidden = hidden_[first + token];
            if (norm) normalise(*norm, update, update);
            const float scale = layer.residual_scale;
            for (int i = 0, width = width_; i < width; ++i) hidden[i] += update[i] * scale;
        };
        linear(kernel_, attended_[first], count, {{layer.output, normed_[0]}}, step_.threads);
        for_tokens(count, [&](int token) {
            add_to_residual(layer.attention_output_norm, token);
            normalise(layer.mlp_norm, hidden_[first + token], normed_[token]);
        });
        std::visit([&](auto& mlp) { mlp.run(kernel_, normed_[0], count, mlp_buffers_, step_.threads); }, layer.mlp);
        for_tokens(count, [&](int token) { add_to_residual(layer.mlp_output_norm, token); });
    }

    void write_output() {
        float* normed = step_.head ? normed_[0] : step_.output;
        for_tokens(tokens_, [&](int token) {
            normalise(decoder_.final_norm_, hidden_[token], normed + int64_t{token} * width_);
        });
        if (!step_.head) return;
        const LmHead& head = *step_.head;
        linear(kernel_, normed, tokens_, {{head.weights, step_.output}}, step_.threads);
        if (head.divisor == 1 && head.softcap == 0) return;
        run_ranges(int64_t{tokens_} * head.weights.outputs, 1, step_.threads, [&](int64_t first, int64_t end) {
            for (int64_t i = first; i < end; ++i) step_.output[i] /= head.divisor;
            for (; head.softcap && first < end; first += kMaxFeatures)
                kernel_.apply_softcap(head.softcap, step_.output + first, std::min<int64_t>(end - first, kMaxFeatures));
        });
    }

    const Decoder& decoder_;
    const Kernel& kernel_;
    const DecoderStep& step_;
    int tokens_;
    const int width_, head_dim_, query_heads_, kv_heads_;
    const Activations hidden_, normed_, queries_, keys_, values_, attended_, log_sum_exp_;
    MlpBuffers mlp_buffers_;
    std::vector<Activations> rotations_; // for each rope: a token's cosines, and then its sines
};

Decoder::Decoder(Kernel kernel, Embedding embedding, std::vector<DecoderLayer> layers, RmsNorm final_norm, int head_dim)
    : kernel_(kernel), embedding_(embedding), layers_(std::move(layers)), final_norm_(final_norm), head_dim_(head_dim) {
    require(!layers_.empty() && head_dim > 0 && head_dim % kCodeBlock == 0,
            "a decoder needs layers, and heads of a multiple of 16 channels");
    require(kv_heads() > 0 && query_heads() % kv_heads() == 0, "the query heads are not a multiple of the KV heads");
    embedding_.table.check();
    const int width = hidden_size();
    require_size(final_norm_, width);
    for (const DecoderLayer& layer : layers_) {
        layer.query.check(query_heads() * head_dim, width);
        layer.key.check(kv_heads() * head_dim, width);
        layer.value.check(kv_heads() * head_dim, width);
        layer.output.check(width, query_heads() * head_dim);
        std::visit([width](auto& mlp) { mlp.check(width); }, layer.mlp);
        require_size(layer.attention_norm, width), require_size(layer.attention_output_norm, width);
        require_size(layer.mlp_norm, width), require_size(layer.mlp_output_norm, width);
        require_size(layer.query_norm, head_dim), require_size(layer.key_norm, head_dim);
    }
}

void Decoder::forward(const DecoderStep& step) const {
    int64_t tokens = 0;
    for (const Segment& segment : step.segments) {
        require(segment.rows > 0 && segment.tokens > 0, "a segment is empty");
        tokens += int64_t{segment.rows} * segment.tokens;
        require(tokens < 1 << 30, "a step has too many tokens");
    }
    require(step.threads > 0 && !step.token_ids != !step.embeddings, "a step needs threads, and ids or embeddings");
    for (const Rope& rope : step.ropes) require(rope.count >= 0 && rope.count <= head_dim_ / 2, "a rope is too wide");
    for (const DecoderLayer& layer : layers_) require(layer.rope < int(step.ropes.size()), "a layer's rope is missing");
    if (step.head) step.head->weights.check(step.head->weights.outputs, hidden_size());
    int64_t previous = -1;
    for (size_t i = 0; step.output_tokens && i < step.output_tokens->size(); previous = (*step.output_tokens)[i++])
        require(previous < (*step.output_tokens)[i] && (*step.output_tokens)[i] < tokens,
                "the output tokens must rise, and lie in the step");
    Forward forward(*this, step, int(tokens));
    // A callback runs PyTorch, which needs the threads for itself, and a tiny model is done before they would wake.
    const bool calls_back =
        std::any_of(step.segments.begin(), step.segments.end(), [](auto& segment) { return bool(segment.attend); });
    const int64_t mlp_width = std::visit([](auto& mlp) { return mlp.active_width(); }, layers_[0].mlp);
    if (calls_back || hidden_size() * mlp_width < kLeastTeamWeights) forward.run();
    else Team::run(step.threads, [&] { forward.run(); });
}

} // namespace kvfold
