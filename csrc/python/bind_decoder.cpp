// The decoder, for Python.
#include "decoder/decoder.hpp"
#include "python/bindings.hpp"

namespace kvfold {
namespace {

using GroupVectors = Array<float, nb::ndim<5>>;
using HeadVectors = nb::ndarray<nb::numpy, float, nb::ndim<4>, nb::c_contig>;

using HeldNorm = Held<RmsNorm>;

using HeldMlp = Held<FeedForward>;

HeldMlp make_mlp(const HeldWeights& gate, const HeldWeights& up, const HeldWeights& down, Activation activation) {
    std::vector<nb::object> owners;
    const Mlp mlp{
        .gate = borrow(gate, owners), .up = borrow(up, owners), .down = borrow(down, owners), .activation = activation};
    return {mlp, std::move(owners)};
}

HeldMlp make_experts(const HeldWeights& router, const HeldWeights& gate_up, const HeldWeights& down,
                     Activation activation, int top_k, bool renormalises) {
    std::vector<nb::object> owners;
    const Experts experts{.router = borrow(router, owners),
                          .gate_up = borrow(gate_up, owners),
                          .down = borrow(down, owners),
                          .activation = activation,
                          .top_k = top_k,
                          .renormalises = renormalises};
    return {experts, std::move(owners)};
}

void make_layer(Held<DecoderLayer>* self, const HeldNorm& attention_norm, const HeldWeights& query,
                const HeldWeights& key, const HeldWeights& value, const HeldWeights& output, const HeldNorm* query_norm,
                const HeldNorm* key_norm, std::optional<int> rope, float attention_scale, float attention_softcap,
                const HeldNorm* attention_output_norm, const HeldNorm& mlp_norm, const HeldMlp& mlp,
                const HeldNorm* mlp_output_norm, float residual_scale) {
    std::vector<nb::object> owners;
    const DecoderLayer layer{.attention_norm = borrow(attention_norm, owners),
                             .query = borrow(query, owners),
                             .key = borrow(key, owners),
                             .value = borrow(value, owners),
                             .output = borrow(output, owners),
                             .query_norm = borrow(query_norm, owners),
                             .key_norm = borrow(key_norm, owners),
                             .rope = rope.value_or(-1),
                             .attention_scale = attention_scale,
                             .attention_softcap = attention_softcap,
                             .attention_output_norm = borrow(attention_output_norm, owners),
                             .mlp_norm = borrow(mlp_norm, owners),
                             .mlp = borrow(mlp, owners),
                             .mlp_output_norm = borrow(mlp_output_norm, owners),
                             .residual_scale = residual_scale};
    new (self) Held<DecoderLayer>{layer, std::move(owners)};
}

void make_decoder(Held<Decoder>* self, const std::string& kernel, const HeldWeights& embedding, float lookup_scale,
                  float input_scale, const std::vector<const Held<DecoderLayer>*>& held_layers,
                  const HeldNorm& final_norm, int head_dim) {
    std::vector<nb::object> owners;
    std::vector<DecoderLayer> layers;
    for (const auto* layer : held_layers) {
        require(layer, "a layer is missing");
        layers.push_back(borrow(*layer, owners));
    }
    Decoder decoder(find_kernel(kernel),
                    {.table = borrow(embedding, owners), .lookup_scale = lookup_scale, .input_scale = input_scale},
                    std::move(layers), borrow(final_norm, owners), head_dim);
    new (self) Held<Decoder>{std::move(decoder), std::move(owners)};
}

struct RopeArguments {
    Vector inverse_frequencies;
    float scale;
};

struct GroupArguments {
    nb::typed<nb::object, BoundMetadata> metadata;
    std::vector<int> layers;
    GroupVectors keys, values, queries;
    Array<float, nb::ndim<4>> log_sum_exp;
    Array<float, nb::shape<2>> peak_range;
};

using Callback = nb::typed<nb::callable, HeadVectors(int, HeadVectors, HeadVectors, HeadVectors)>;

struct SegmentArguments {
    int rows, tokens;
    std::vector<GroupArguments> groups;
    std::optional<Callback> attend;
};

// The callback gets copies, which it may keep.
AttentionCallback make_callback(const Decoder& decoder, const SegmentArguments& segment) {
    return [&](int layer, const float* queries, const float* keys, const float* values, float* output) {
        const size_t rows = segment.rows, tokens = segment.tokens, head_dim = decoder.head_dim();
        nb::gil_scoped_acquire locked;
        const auto copy = [&](const float* source, size_t heads) {
            return HeadVectors(const_cast<float*>(source), {rows, tokens, heads, head_dim}).cast(nb::rv_policy::copy);
        };
        const nb::object returned = (*segment.attend)(layer, copy(queries, decoder.query_heads()),
                                                      copy(keys, decoder.kv_heads()), copy(values, decoder.kv_heads()));
        const auto result = nb::cast<Array<const float>>(returned);
        require(result.size() == rows * tokens * decoder.query_heads() * head_dim,
                "attention's output has another shape");
        std::copy_n(result.data(), result.size(), output);
    };
}

Segment make_segment(const Decoder& decoder, const SegmentArguments& arguments) {
    Segment segment{.rows = arguments.rows, .tokens = arguments.tokens};
    if (arguments.attend) segment.attend = make_callback(decoder, arguments);
    for (const GroupArguments& group : arguments.groups) {
        const size_t vectors = size_t(arguments.rows) * arguments.tokens * group.layers.size();
        const size_t key_size = vectors * decoder.kv_heads() * decoder.head_dim(),
                     queries = vectors * decoder.query_heads();
        require(group.keys.size() == key_size && group.values.size() == key_size &&
                    (!group.queries.is_valid() || group.queries.size() == queries * decoder.head_dim()) &&
                    (!group.log_sum_exp.is_valid() || group.log_sum_exp.size() == queries),
                "a group's arrays do not fit its tokens");
        segment.groups.push_back({.metadata = &nb::cast<const BoundMetadata&>(group.metadata).metadata,
                                  .layers = group.layers,
                                  .keys = group.keys.data(),
                                  .values = group.values.data(),
                                  .queries = group.queries.data(),
                                  .log_sum_exp = group.log_sum_exp.data(),
                                  .peak_range = group.peak_range.data()});
    }
    return segment;
}

void run_decoder(const Held<Decoder>& self, const std::vector<SegmentArguments>& segments, Int64s token_ids,
                 Array<const float, nb::ndim<2>> embeddings, Int64s positions, const std::vector<RopeArguments>& ropes,
                 std::optional<std::vector<int64_t>> output_tokens, const Held<LmHead>* head,
                 Array<float, nb::ndim<2>> output, int threads) {
    const Decoder& decoder = self.value;
    DecoderStep step{.token_ids = token_ids.data(),
                     .embeddings = embeddings.data(),
                     .positions = positions.data(),
                     .output_tokens = std::move(output_tokens),
                     .head = head ? &head->value : nullptr,
                     .output = output.data(),
                     .threads = threads};
    size_t tokens = 0;
    for (const SegmentArguments& segment : segments) {
        step.segments.push_back(make_segment(decoder, segment));
        tokens += size_t(segment.rows) * segment.tokens;
    }
    for (const auto& [frequencies, scale] : ropes)
        step.ropes.push_back(
            {.inverse_frequencies = frequencies.data(), .count = int(frequencies.size()), .scale = scale});
    require(positions.size() == tokens && (!token_ids.is_valid() || token_ids.size() == tokens) &&
                (!embeddings.is_valid() || embeddings.size() == tokens * decoder.hidden_size()),
            "the inputs do not match the segments");
    require(output.shape(0) == (step.output_tokens ? step.output_tokens->size() : tokens) &&
                int64_t(output.shape(1)) == (head ? head->value.weights.outputs : decoder.hidden_size()),
            "the output has another shape");
    nb::gil_scoped_release unlocked;
    decoder.forward(step);
}

void bind_layers(nb::module_& module) {
    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::silu)
        .value("gelu_tanh", Activation::gelu_tanh);
    nb::class_<HeldNorm>(module, "RmsNorm")
        .def(
            "__init__",
            [](HeldNorm* self, Vector weight, float epsilon, float offset) {
                const RmsNorm norm{
                    .weight = weight.data(), .size = int(weight.size()), .epsilon = epsilon, .offset = offset};
                new (self) HeldNorm{norm, {owner_of(weight)}};
            },
            "weight"_a.noconvert(), nb::kw_only(), "epsilon"_a, "offset"_a);
    nb::class_<Held<LmHead>>(module, "LmHead")
        .def(
            "__init__",
            [](Held<LmHead>* self, const HeldWeights& weights, float divisor, float softcap) {
                new (self)
                    Held<LmHead>{{.weights = weights.value, .divisor = divisor, .softcap = softcap}, weights.owners};
            },
            "weights"_a, nb::kw_only(), "divisor"_a, "softcap"_a);
    nb::class_<HeldMlp>(module, "FeedForward")
        .def_static("mlp", &make_mlp, nb::kw_only(), "gate"_a, "up"_a, "down"_a, "activation"_a)
        .def_static("experts", &make_experts, nb::kw_only(), "router"_a, "gate_up"_a, "down"_a, "activation"_a,
                    "top_k"_a, "renormalises"_a);
    nb::class_<Held<DecoderLayer>>(module, "DecoderLayer")
        .def("__init__", &make_layer, nb::kw_only(), "attention_norm"_a, "query"_a, "key"_a, "value"_a, "output"_a,
             "query_norm"_a.none(), "key_norm"_a.none(), "rope"_a.none(), "attention_scale"_a, "attention_softcap"_a,
             "attention_output_norm"_a.none(), "mlp_norm"_a, "mlp"_a, "mlp_output_norm"_a.none(), "residual_scale"_a);
}

} // namespace

void bind_decoder(nb::module_& module) {
    bind_layers(module);
    nb::class_<RopeArguments>(module, "Rope").def(nb::init<Vector, float>(), "inverse_frequencies"_a, "scale"_a);
    nb::class_<GroupArguments>(module, "LayerGroup")
        .def(nb::init<decltype(GroupArguments::metadata), std::vector<int>, GroupVectors, GroupVectors, GroupVectors,
                      decltype(GroupArguments::log_sum_exp), decltype(GroupArguments::peak_range)>(),
             nb::kw_only(), "metadata"_a, "layers"_a, "keys"_a.noconvert(), "values"_a.noconvert(),
             "queries"_a.noconvert().none(), "log_sum_exp"_a.noconvert().none(), "peak_range"_a.noconvert());
    nb::class_<SegmentArguments>(module, "Segment")
        .def(nb::init<int, int, std::vector<GroupArguments>, std::optional<Callback>>(), nb::kw_only(), "rows"_a,
             "tokens"_a, "groups"_a, "attend"_a.none());
    nb::class_<Held<Decoder>>(module, "Decoder")
        .def("__init__", &make_decoder, nb::kw_only(), "kernel"_a, "embedding"_a, "lookup_scale"_a, "input_scale"_a,
             "layers"_a, "final_norm"_a, "head_dim"_a)
        .def("forward", &run_decoder, nb::kw_only(), "segments"_a, "token_ids"_a.none(), "embeddings"_a.none(),
             "positions"_a, "ropes"_a, "output_tokens"_a.none(), "head"_a.none(), "output"_a.noconvert(), "threads"_a);
}

} // namespace kvfold
