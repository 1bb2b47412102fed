// A Llama-like decoder: the embedding, all layers and the head in one call. It borrows the model's weights, and never
// writes to the KV cache. models/native/weights.py maps each family of models onto these structs.
#pragma once

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "attention/attention.hpp"
#include "decoder/experts.hpp"

namespace kvfold {

// x / rms(x) * (offset + weight)
struct RmsNorm {
    const float* weight;
    int32_t size;
    float epsilon;
    float offset = 0;
};

using FeedForward = std::variant<Mlp, Experts>;

struct DecoderLayer {
    RmsNorm attention_norm;
    Weights query, key, value, output;
    std::optional<RmsNorm> query_norm, key_norm; // over each head
    int rope = -1;                               // an index into the step's ropes, or -1 for no rotary embedding
    float attention_scale;
    float attention_softcap = 0;
    std::optional<RmsNorm> attention_output_norm;

    RmsNorm mlp_norm;
    FeedForward mlp;
    std::optional<RmsNorm> mlp_output_norm;

    float residual_scale = 1; // of what attention and the MLP add
};

struct Embedding {
    Weights table;
    float lookup_scale = 1; // of rows of the table
    float input_scale = 1;  // of those, and of embeddings that the caller gives
};

struct LmHead {
    Weights weights;
    float divisor = 1;
    float softcap = 0;
};

// Rotates the first 2 * count channels of each head, pairing channel i with channel i + count.
struct Rope {
    const float* inverse_frequencies;
    int32_t count;
    float scale = 1;
};

// Layers that share attention metadata, and where their new tokens go. Arrays are [rows, layers, heads, tokens, ...].
struct LayerGroup {
    const AttentionMetadata* metadata;
    std::vector<int> layers;
    float *keys, *values;
    float* queries = nullptr; // multiplied by the attention's scale
    float* log_sum_exp = nullptr;
    float* peak_range; // is widened to the least and the greatest peak magnitude of any new key or value
};

// Takes a layer's index, its queries, keys and values, and the output to fill. All are [rows, tokens, heads, head_dim].
using AttentionCallback = std::function<void(int, const float*, const float*, const float*, float*)>;

// The tokens of a step that belong to one KV cache. Its groups must cover every layer, unless it has a callback.
struct Segment {
    int rows, tokens;
    std::vector<LayerGroup> groups;
    AttentionCallback attend;
};

// Its tokens are those of the segments, in order, each row after row.
struct DecoderStep {
    std::vector<Segment> segments;
    const int64_t* token_ids = nullptr;
    const float* embeddings = nullptr; // [tokens, hidden size], in place of the ids
    const int64_t* positions;
    std::vector<Rope> ropes;
    std::optional<std::vector<int64_t>> output_tokens; // rising; by default all
    const LmHead* head = nullptr;
    float* output; // [output tokens, vocabulary] with a head, else [output tokens, hidden size]
    int threads;
};

class Decoder {
  public:
    // Throws std::invalid_argument unless the shapes fit together.
    Decoder(Kernel kernel, Embedding embedding, std::vector<DecoderLayer> layers, RmsNorm final_norm, int head_dim);

    // Throws std::out_of_range for an id that is not in the embedding, and whatever attention throws.
    void forward(const DecoderStep& step) const;

    int hidden_size() const { return embedding_.table.inputs; }
    int head_dim() const { return head_dim_; }
    int query_heads() const { return layers_[0].query.outputs / head_dim_; }
    int kv_heads() const { return layers_[0].key.outputs / head_dim_; }

  private:
    class Forward;

    Kernel kernel_;
    Embedding embedding_;
    std::vector<DecoderLayer> layers_;
    RmsNorm final_norm_;
    int head_dim_;
};

} // namespace kvfold
