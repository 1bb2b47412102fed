// Attention and attention scores, for Python. kernels/backend.py says what the arrays mean.
#include <cstring>

#include "attention/reading.hpp"
#include "attention/scores.hpp"
#include "python/bindings.hpp"

namespace kvfold {
namespace {

using Strided = nb::ndarray<nb::ro, nb::device::cpu, nb::ndim<4>>;
template <int Axes> using IntArray = Array<const int32_t, nb::ndim<Axes>>;
template <int Axes> using FloatArray = Array<const float, nb::ndim<Axes>>;
template <int Axes> using ByteArray = Array<uint8_t, nb::ndim<Axes>>;
using WordArray = Array<const uint32_t, nb::ndim<1>>;
using SpanArray = Array<const int32_t, nb::shape<-1, -1, 4>>;
using TripleArray = Array<const int32_t, nb::shape<-1, 3>>;
using StepArray = Array<const int32_t, nb::shape<-1, sizeof(Instruction) / 4>>;
using TurnArray = Array<const float, nb::shape<-1, 2, -1>>;

template <class T, class Source> std::vector<T> copy_as(const Source& array) {
    const auto* first = reinterpret_cast<const T*>(array.data());
    return array.is_valid() ? std::vector<T>(first, first + array.nbytes() / sizeof(T)) : std::vector<T>();
}

struct SpillFileArguments {
    int descriptor;
    WordArray checksum_key, stamps;
};

struct SlabArguments {
    Slab slab{};
    Array<const uint8_t, nb::ndim<2>> data;
    std::optional<SpillFileArguments> file;

    static SlabArguments in_memory(Format format, Array<const uint8_t, nb::ndim<2>> data) {
        const Slab slab{.data = data.data(),
                        .pages = int64_t(data.shape(0)),
                        .page_bytes = int64_t(data.shape(1)),
                        .format = format};
        return {.slab = slab, .data = data};
    }

    static SlabArguments offloaded(Format format, int64_t pages, int64_t page_bytes, int block_bytes, bool by_token,
                                   std::optional<SpillFileArguments> file) {
        Slab slab{.pages = pages,
                  .page_bytes = page_bytes,
                  .format = format,
                  .segment = {.place = file ? Place::file : Place::elsewhere,
                              .file = file ? file->descriptor : -1,
                              .block_bytes = block_bytes,
                              .by_token = by_token}};
        if (file) {
            require(slab.records() > 0 && int64_t(file->stamps.size()) == pages &&
                        int64_t(file->checksum_key.size()) == (int64_t{block_bytes} / slab.records() + 7) / 8 * 2,
                    "a file's checksums do not match its blocks");
            slab.segment.key = file->checksum_key.data(), slab.segment.stamps = file->stamps.data();
        }
        return {.slab = slab, .file = file};
    }
};

// A slab that has been freed is null.
using Slabs = std::vector<std::optional<const SlabArguments*>>;

std::vector<Slab> make_slabs(const Slabs& arguments) {
    std::vector<Slab> slabs;
    for (const auto& slab : arguments) slabs.push_back(slab ? (*slab)->slab : Slab{});
    return slabs;
}

struct CodingArguments {
    StepArray steps;
    TripleArray programs; // each one's first and last step, and its column
    FloatArray<1> book;
    int row_width;
    int64_t header_bytes;
    Array<const int32_t> headers;
    TurnArray turns;

    Coding make() const {
        Coding coding{.row_width = row_width,
                      .book_floats = int64_t(book.size()),
                      .header_bytes = header_bytes,
                      .headers = copy_as<int32_t>(headers),
                      .turns = turns.size() ? turns.data() : nullptr,
                      .turn_pages = int64_t(turns.shape(0)),
                      .pairs = int64_t(turns.shape(2))};
        const auto* first = reinterpret_cast<const Instruction*>(steps.data());
        for (size_t i = 0; i < programs.shape(0); ++i) {
            const int32_t begin = programs(i, 0), end = programs(i, 1);
            require(begin >= 0 && begin <= end && size_t(end) <= steps.shape(0), "a program lies outside the steps");
            coding.programs.push_back(
                {.begin = first + begin, .end = first + end, .book = book.data(), .column = programs(i, 2)});
        }
        return coding;
    }
};

struct SpansArguments {
    Array<const int32_t> pages;
    SpanArray spans;
    int width;
    std::optional<CodingArguments> coding;

    PageSpans make(const Slabs& slabs, bool are_keys) const {
        return {make_slabs(slabs), copy_as<int32_t>(pages),           copy_as<Span>(spans), int(spans.shape(1)), width,
                are_keys,          coding ? coding->make() : Coding{}};
    }

    Biases make_biases(const Slabs& slabs) const {
        require(spans.shape(1) == 1, "each head's biases are one span");
        return {make_slabs(slabs), copy_as<int32_t>(pages), copy_as<Span>(spans)};
    }
};

struct IndexArguments {
    Rule rule;
    Array<const int32_t> pages;
    TripleArray covered;
    ByteArray<1> scratch;
    Array<int32_t, nb::ndim<2>> kept_tokens;
    ByteArray<3> kept_records;

    Index make(const Slabs& slabs, int key_width) const {
        Kept kept;
        if (kept_tokens.size()) {
            require(kept_tokens.shape(0) == covered.shape(0) && int64_t(kept_tokens.shape(1)) == rule.top &&
                        kept_records.shape(0) == kept_tokens.shape(0) && kept_records.shape(1) == kept_tokens.shape(1),
                    "each head needs a slot for every token that it may keep");
            kept = {.tags = kept_tokens.data(),
                    .records = kept_records.data(),
                    .record_bytes = int64_t(kept_records.shape(2))};
        }
        return {rule,
                key_width,
                make_slabs(slabs),
                copy_as<int32_t>(pages),
                copy_as<Summarised>(covered),
                kept,
                {scratch.data(), scratch.size()}};
    }
};

struct VerificationArguments {
    bool stores_float16;
    std::vector<std::optional<SlabArguments>> draft_slabs;
    std::optional<SpansArguments> draft_keys, draft_values;

    Verification make() const {
        if (!draft_keys || !draft_values) return {stores_float16};
        Slabs slabs;
        for (const auto& slab : draft_slabs) slabs.push_back(slab ? std::optional(&*slab) : std::nullopt);
        return {stores_float16, DraftPages{draft_keys->make(slabs, true), draft_values->make(slabs, false)}};
    }
};

struct ColumnsArguments {
    IntArray<3> indices;
    FloatArray<4> keys, values;
};

struct SparsityArguments {
    IntArray<3> first;
    IntArray<2> opening;
    int dilation;
    std::optional<Array<const uint8_t, nb::ndim<2>>> asking;
    std::optional<Array<const uint8_t, nb::ndim<4>>> blocks;
    std::optional<ColumnsArguments> columns;

    Sparsity make(size_t sequences, const Call& call) const {
        const auto require_heads = [&](const auto& array, const Tensor& like) {
            require(array.shape(0) == sequences && int64_t(array.shape(1)) == like.shape[1] &&
                        array.size() <= INT32_MAX,
                    "a sparse pattern does not match the sequences and the heads");
        };
        require_heads(first, call.keys), require_heads(opening, call.keys);
        Sparsity sparsity{
            .first = first.data(), .opening = opening.data(), .tokens = int(first.shape(2)), .dilation = dilation};
        if (asking) require_heads(*asking, call.queries), sparsity.asking = asking->data();
        if (blocks) {
            require_heads(*blocks, call.queries);
            sparsity.blocks = blocks->data();
            sparsity.tiles = int(blocks->shape(2)), sparsity.block_count = int(blocks->shape(3));
        }
        if (columns) {
            const auto& [indices, keys, values] = *columns;
            require_heads(indices, call.queries), require_heads(keys, call.queries),
                require_heads(values, call.queries);
            require(keys.shape(2) == indices.shape(2) && int64_t(keys.shape(3)) == call.keys.shape[3] &&
                        values.shape(2) == indices.shape(2) && int64_t(values.shape(3)) == call.values.shape[3],
                    "the columns' keys and values do not match their indices");
            sparsity.columns = indices.data(), sparsity.column_count = int(indices.shape(2));
            sparsity.column_keys = keys.data(), sparsity.column_values = values.data();
        }
        return sparsity;
    }
};

Tensor make_tensor(const Strided& array) {
    require(array.stride(3) == 1, "a tensor's channels must be contiguous");
    Tensor tensor{.data = static_cast<const uint8_t*>(array.data()), .kind = kind_of(array.dtype())};
    for (int axis = 0; axis < 4; ++axis) tensor.shape[axis] = int64_t(array.shape(axis));
    for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] = array.stride(axis) * int64_t(array.itemsize());
    return tensor;
}

void make_metadata(BoundMetadata* self, const std::string& kernel, const Slabs& slabs, const SpansArguments& keys,
                   const SpansArguments& values, TripleArray sequences, int layers, int kv_heads, int window,
                   Array<const int32_t> first_visible, ByteArray<1> fetch_buffer, const IndexArguments* index,
                   bool stored_only, bool is_latent, const VerificationArguments* verification,
                   const SpansArguments* biases) {
    FetchOptions fetch_options{.buffer = {fetch_buffer.data(), fetch_buffer.size()}, .stored_only = stored_only};
    if (index) fetch_options.index = index->make(slabs, keys.width);
    std::vector<nb::object> borrowed{nb::find(keys), nb::find(values), nb::cast(fetch_buffer), nb::find(index),
                                     nb::find(verification)};
    for (const auto& slab : slabs) borrowed.push_back(nb::find(slab.value_or(nullptr)));
    new (self) BoundMetadata{
        .metadata = AttentionMetadata(find_kernel(kernel), keys.make(slabs, true), values.make(slabs, false),
                                      copy_as<Sequence>(sequences), layers, kv_heads, window,
                                      copy_as<int32_t>(first_visible), std::move(fetch_options), is_latent,
                                      verification ? std::optional(verification->make()) : std::nullopt,
                                      biases ? biases->make_biases(slabs) : Biases{}),
        .borrowed = std::move(borrowed)};
}

void run_attention(const BoundMetadata& self, int layer, Strided queries, Strided keys, Strided values, float scale,
                   float softcap, FloatArray<1> sink_logits, Array<float, nb::ndim<4>> output,
                   Array<float, nb::ndim<3>> log_sum_exp, int threads, const SparsityArguments* pattern,
                   IntArray<1> query_tokens) {
    const auto matches_queries = [&](const auto& array) {
        return array.shape(0) == queries.shape(0) && array.shape(1) == queries.shape(2) &&
               array.shape(2) == queries.shape(1);
    };
    require(matches_queries(output) && output.shape(3) == size_t(self.metadata.value_width()),
            "the output must be [rows, tokens, query heads, value head_dim]");
    require(matches_queries(log_sum_exp), "the log-sum-exp must be [rows, tokens, query heads]");
    require(!sink_logits.is_valid() || sink_logits.shape(0) == queries.shape(1),
            "there must be one sink logit for each query head");
    require(!query_tokens.is_valid() || query_tokens.shape(0) == queries.shape(2), "each query needs its token");
    Call call{.layer = layer,
              .queries = make_tensor(queries),
              .keys = make_tensor(keys),
              .values = make_tensor(values),
              .scale = scale,
              .softcap = softcap,
              .sink_logits = sink_logits.data(),
              .output = output.data(),
              .log_sum_exp = log_sum_exp.data(),
              .threads = threads,
              .query_tokens = query_tokens.data()};
    std::optional<Sparsity> sparsity;
    if (pattern) call.sparsity = &sparsity.emplace(pattern->make(self.metadata.sequence_count(), call));
    nb::gil_scoped_release unlocked;
    self.metadata.run(call);
}

void run_attention_scores(const std::string& kernel, const Slabs& slabs, const SpansArguments& keys,
                          const SpansArguments* latents, FloatArray<4> queries, FloatArray<3> log_sum_exp,
                          Array<const int32_t, nb::shape<-1, -1, 2>> visible, float softcap, Reduction reduction,
                          Array<float, nb::ndim<2>> output, int threads) {
    const size_t heads = queries.shape(0), tokens = queries.shape(1), group = queries.shape(2);
    require(log_sum_exp.shape(0) == heads && log_sum_exp.shape(1) == tokens && log_sum_exp.shape(2) == group &&
                visible.shape(0) == heads && visible.shape(1) == tokens && output.shape(0) == heads,
            "the queries, their ranges, their log-sum-exp and the output differ in shape");
    require(int64_t(queries.shape(3)) == int64_t{keys.width} + (latents ? latents->width : 0),
            "the queries differ in width from the keys");
    const PageSpans key_tables = keys.make(slabs, true);
    const std::optional<PageSpans> latent_tables = latents ? std::optional(latents->make(slabs, false)) : std::nullopt;
    const Kernel chosen = find_kernel(kernel);
    nb::gil_scoped_release unlocked;
    attention_scores(chosen, key_tables,
                     {.heads = heads,
                      .tokens = int(tokens),
                      .group = int(group),
                      .queries = queries.data(),
                      .log_sum_exp = log_sum_exp.data(),
                      .visible = visible.data(),
                      .softcap = softcap,
                      .kind = reduction,
                      .output = output.data(),
                      .columns = output.shape(1),
                      .threads = threads,
                      .latents = latent_tables ? &*latent_tables : nullptr});
}

void run_read_tokens(const std::string& kernel, const Slabs& slabs, const SpansArguments& spans, int begin,
                     nb::ndarray<float, nb::device::cpu, nb::ndim<3>> output, Vector cos, Vector sin, bool interleaved,
                     int threads) {
    const PageSpans tables = spans.make(slabs, true);
    require(output.shape(0) == tables.heads() && int64_t(output.shape(2)) == tables.width() && output.stride(2) == 1 &&
                (output.shape(1) == 1 || output.stride(1) == tables.width()) && cos.size() == sin.size(),
            "the output needs a contiguous row for each head and token, and each angle a cosine and a sine");
    const Kernel chosen = find_kernel(kernel);
    nb::gil_scoped_release unlocked;
    read_tokens(chosen, tables,
                {.begin = begin,
                 .count = int(output.shape(1)),
                 .output = output.data(),
                 .head_stride = output.stride(0),
                 .rotation = {cos.data(), sin.data(), int(cos.size()), interleaved},
                 .threads = threads});
}

void write_rows(const std::string& kernel, const Slabs& arguments, IntArray<1> pages,
                Array<const int64_t, nb::ndim<1>> rows, Array<const float> tokens, int threads) {
    require(pages.size() == rows.size() && pages.size() && tokens.size() % pages.size() == 0 && threads > 0,
            "each token needs a page and a row");
    const std::vector<Slab> slabs = make_slabs(arguments);
    const Kernel chosen = find_kernel(kernel);
    const size_t width = tokens.size() / pages.size();
    const auto write = [&](int64_t i) {
        const int32_t page = pages(i), slot = page & kSlotMask;
        require(page >= 0 && size_t(page >> kSlotBits) < slabs.size(), "a page id is not in the pool");
        const Slab& slab = slabs[page >> kSlotBits];
        const bool is_half = slab.format.kind == Kind::float16;
        const int64_t row_bytes = width * (is_half ? 2 : 4);
        require(slab.data && slot < slab.pages && (is_half || slab.format.kind == Kind::float32) &&
                    width % kCodeBlock == 0 && size_t(slab.format.width) == width && rows(i) >= 0 &&
                    rows(i) < slab.page_bytes / row_bytes,
                "a row does not lie in a float page of the tokens' width");
        uint8_t* target = const_cast<uint8_t*>(slab.data) + slot * slab.page_bytes + rows(i) * row_bytes;
        if (is_half) chosen.narrow(tokens.data() + i * width, int(width), reinterpret_cast<uint16_t*>(target));
        else std::memcpy(target, tokens.data() + i * width, row_bytes);
    };
    run_each(pages.size(), width, threads, write);
}

void bind_pages(nb::module_& module) {
    nb::enum_<Kind>(module, "PageKind")
        .value("float32", Kind::float32)
        .value("float16", Kind::float16)
        .value("bfloat16", Kind::bfloat16)
        .value("rows", Kind::rows)
        .value("columns", Kind::columns)
        .value("int32", Kind::words)
        .value("coded", Kind::coded);
    nb::class_<Format>(module, "PageFormat")
        .def(nb::init<Kind, int, int, int, int>(), nb::kw_only(), "kind"_a, "bits"_a, "tokens"_a, "width"_a, "group"_a);
    nb::class_<SpillFileArguments>(module, "SpillFile")
        .def(nb::init<int, WordArray, WordArray>(), nb::kw_only(), "descriptor"_a, "checksum_key"_a, "stamps"_a);
    nb::class_<SlabArguments>(module, "Slab")
        .def_static("in_memory", &SlabArguments::in_memory, "format"_a, "data"_a)
        .def_static("offloaded", &SlabArguments::offloaded, "format"_a, nb::kw_only(), "pages"_a, "page_bytes"_a,
                    "block_bytes"_a, "by_token"_a, "file"_a.none(), "Without a file, another process attends to them.");
    nb::class_<CodingArguments>(module, "Coding")
        .def(nb::init<StepArray, TripleArray, FloatArray<1>, int, int64_t, Array<const int32_t>, TurnArray>(),
             nb::kw_only(), "steps"_a, "programs"_a, "book"_a, "row_width"_a, "header_bytes"_a, "headers"_a, "turns"_a);
    nb::class_<SpansArguments>(module, "PageSpans")
        .def(nb::init<Array<const int32_t>, SpanArray, int, std::optional<CodingArguments>>(), nb::kw_only(), "pages"_a,
             "spans"_a, "width"_a, "coding"_a = nb::none());
}

void bind_patterns(nb::module_& module) {
    nb::enum_<Summary>(module, "Summary").value("sketch", Summary::sketch).value("boxes", Summary::boxes);
    nb::class_<Rule>(module, "SelectionRule")
        .def(nb::init<Summary, int, int, int, int>(), nb::kw_only(), "summary"_a, "bits"_a, "page_tokens"_a,
             "entry_tokens"_a, "top"_a);
    nb::class_<IndexArguments>(module, "PageIndex")
        .def(nb::init<Rule, Array<const int32_t>, TripleArray, ByteArray<1>, Array<int32_t, nb::ndim<2>>,
                      ByteArray<3>>(),
             nb::kw_only(), "rule"_a, "pages"_a, "covered"_a, "scratch"_a, "kept_tokens"_a, "kept_records"_a);
    nb::class_<ColumnsArguments>(module, "Columns")
        .def(nb::init<IntArray<3>, FloatArray<4>, FloatArray<4>>(), nb::kw_only(), "indices"_a, "keys"_a, "values"_a);
    nb::class_<SparsityArguments>(module, "Sparsity")
        .def(nb::init<IntArray<3>, IntArray<2>, int, decltype(SparsityArguments::asking),
                      decltype(SparsityArguments::blocks), std::optional<ColumnsArguments>>(),
             nb::kw_only(), "first"_a, "opening"_a, "dilation"_a, "asking"_a.none(), "blocks"_a.none(),
             "columns"_a.none());
}

} // namespace

void bind_attention(nb::module_& module) {
    bind_pages(module);
    bind_patterns(module);
    nb::class_<VerificationArguments>(module, "Verification")
        .def(nb::init<bool, decltype(VerificationArguments::draft_slabs), std::optional<SpansArguments>,
                      std::optional<SpansArguments>>(),
             nb::kw_only(), "stores_float16"_a, "draft_slabs"_a, "draft_keys"_a.none(), "draft_values"_a.none());
    nb::class_<BoundMetadata>(module, "AttentionMetadata")
        .def("__init__", &make_metadata, nb::kw_only(), "kernel"_a, "slabs"_a, "keys"_a, "values"_a, "sequences"_a,
             "layers"_a, "kv_heads"_a, "window"_a, "first_visible"_a.none(), "fetch_buffer"_a.none(),
             "index"_a.none() = nb::none(), "stored_only"_a = false, "is_latent"_a = false,
             "verification"_a.none() = nb::none(), "biases"_a.none() = nb::none())
        .def("run", &run_attention, "layer"_a, "queries"_a, "keys"_a, "values"_a, nb::kw_only(), "scale"_a, "softcap"_a,
             "sink_logits"_a.none(), "output"_a.noconvert(), "log_sum_exp"_a.noconvert(), "threads"_a,
             "sparsity"_a.none() = nb::none(), "query_tokens"_a.none() = nb::none());
    module.def("write_rows", &write_rows, "kernel"_a, "slabs"_a, "pages"_a, "rows"_a, "tokens"_a, "threads"_a,
               "Writes float32 token i to a row of a float32 or float16 page.");
    module.def("read_tokens", &run_read_tokens, nb::kw_only(), "kernel"_a, "slabs"_a, "spans"_a, "begin"_a,
               "output"_a.noconvert(), "cos"_a, "sin"_a, "interleaved"_a, "threads"_a,
               "Fills `output` with each head's tokens from `begin` on, rotated by these angles.");
    nb::enum_<Reduction>(module, "Reduction")
        .value("sum", Reduction::sum)
        .value("max", Reduction::max)
        .value("votes", Reduction::votes);
    module.def("attention_scores", &run_attention_scores, nb::kw_only(), "kernel"_a, "slabs"_a, "keys"_a,
               "latents"_a.none(), "queries"_a, "log_sum_exp"_a, "visible"_a, "softcap"_a, "reduction"_a,
               "output"_a.noconvert(), "threads"_a);
}

} // namespace kvfold
