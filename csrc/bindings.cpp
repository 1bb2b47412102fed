// The Python module. It takes plain buffers, through DLPack or NumPy, and does not link against PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention.hpp"
#include "dispatch.hpp"
#include "linear.hpp"
#include "tally.hpp"
#include "tape.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvfold {
namespace {

template <class T, class... Shape> using Array = nb::ndarray<T, nb::device::cpu, nb::c_contig, Shape...>;
using Strided = nb::ndarray<nb::ro, nb::device::cpu, nb::ndim<4>>;
using SlabArray = Array<const uint8_t, nb::ndim<2>>;
using SpanArray = Array<const int32_t, nb::shape<-1, -1, 4>>;
using ByteArray = Array<uint8_t, nb::ndim<1>>;
using WordArray = Array<const uint32_t, nb::ndim<1>>;
// The pages, their format and their shelf. A slab that is not in memory adds its shape to that, and one in a file has
// the key and the stamps of its checksums.
using Slabs = std::vector<std::tuple<SlabArray, std::array<int32_t, 5>, std::array<int32_t, 6>,
                                     std::optional<std::tuple<WordArray, WordArray>>>>;
// The rule, the table of summaries, what they summarise, scratch memory, and the kept tokens' tags and records.
using Summaries = std::tuple<std::array<int32_t, 5>, Array<const int32_t>, Array<const int32_t, nb::shape<-1, 3>>,
                             ByteArray, Array<int32_t, nb::ndim<2>>, Array<uint8_t, nb::ndim<3>>>;

// The steps, each program's first and last step and its column, the book, the width of a row, the size of a header,
// the headers and the turns.
using Programs = std::tuple<Array<const int32_t, nb::shape<-1, sizeof(Step) / 4>>,
                            Array<const int32_t, nb::shape<-1, 3>>, Array<const float, nb::ndim<1>>, int, int64_t,
                            Array<const int32_t>, Array<const float, nb::shape<-1, 2, -1>>>;

// The first keys of the bands, the openings, the dilation, the asking heads, the blocks, and the columns.
using Columns =
    std::tuple<Array<const int32_t, nb::ndim<3>>, Array<const float, nb::ndim<4>>, Array<const float, nb::ndim<4>>>;
using Pattern = std::tuple<Array<const int32_t, nb::ndim<3>>, Array<const int32_t, nb::ndim<2>>, int,
                           std::optional<Array<const uint8_t, nb::ndim<2>>>,
                           std::optional<Array<const uint8_t, nb::ndim<4>>>, std::optional<Columns>>;

template <class T, class Source> std::vector<T> copy_as(const Source& array) {
    const auto* first = reinterpret_cast<const T*>(array.data());
    return array.is_valid() ? std::vector<T>(first, first + array.nbytes() / sizeof(T)) : std::vector<T>();
}

std::vector<Slab> make_slabs(const Slabs& arrays) {
    std::vector<Slab> slabs;
    for (const auto& [array, format, shelf, checksums] : arrays) {
        const bool in_memory = Place{shelf[0]} == Place::memory;
        slabs.push_back({array.data(),
                         in_memory ? int64_t(array.shape(0)) : shelf[4],
                         in_memory ? int64_t(array.shape(1)) : shelf[5],
                         {Kind{format[0]}, format[1], format[2], format[3], format[4]},
                         {Place{shelf[0]}, shelf[1], shelf[2], shelf[3]}});
        if (!checksums) continue;
        const auto& [key, stamps] = *checksums;
        Slab& slab = slabs.back();
        require(slab.records() > 0 && int64_t(key.size()) == (int64_t{shelf[2]} / slab.records() + 7) / 8 * 2 &&
                    int64_t(stamps.size()) == slab.pages,
                "a file's checksums do not match its blocks");
        slab.shelf.key = key.data(), slab.shelf.stamps = stamps.data();
    }
    return slabs;
}

Coding make_coding(const std::optional<Programs>& given) {
    if (!given) return {};
    const auto& [steps, programs, book, row_width, header_bytes, headers, turns] = *given;
    Coding coding{{},
                  row_width,
                  int64_t(book.size()),
                  header_bytes,
                  copy_as<int32_t>(headers),
                  turns.size() ? turns.data() : nullptr,
                  int64_t(turns.shape(0)),
                  int64_t(turns.shape(2))};
    const auto* first = reinterpret_cast<const Step*>(steps.data());
    for (size_t i = 0; i < programs.shape(0); ++i) {
        const int32_t* own = programs.data() + 3 * i;
        require(own[0] >= 0 && own[0] <= own[1] && size_t(own[1]) <= steps.shape(0),
                "a program lies outside the steps");
        coding.programs.push_back({first + own[0], first + own[1], book.data(), own[2]});
    }
    return coding;
}

Tables make_tables(const Slabs& slabs, const Array<const int32_t>& table, const SpanArray& spans, int width,
                   bool are_keys, const std::optional<Programs>& programs = {}) {
    return {make_slabs(slabs), copy_as<int32_t>(table), copy_as<Span>(spans), int(spans.shape(1)), width,
            are_keys,          make_coding(programs)};
}

std::optional<Index> make_index(const Slabs& slabs, const std::optional<Summaries>& summaries, int key_width) {
    if (!summaries) return std::nullopt;
    const auto& [rule, table, heads, scratch, tags, records] = *summaries;
    Kept kept;
    if (tags.size()) {
        require(tags.shape(0) == heads.shape(0) && int64_t(tags.shape(1)) == rule[4] &&
                    records.shape(0) == tags.shape(0) && records.shape(1) == tags.shape(1),
                "each head needs a slot for every token that it may keep");
        kept = {tags.data(), records.data(), int64_t(records.shape(2)), 0};
    }
    return Index({Summary{rule[0]}, rule[1], rule[2], rule[3], rule[4]}, key_width, make_slabs(slabs),
                 copy_as<int32_t>(table), copy_as<Summarised>(heads), kept, {scratch.data(), scratch.size()});
}

Kind kind_of(nb::dlpack::dtype type) {
    using Code = nb::dlpack::dtype_code;
    const auto is = [type](Code code, int bits) {
        return type.code == uint8_t(code) && type.bits == bits && type.lanes == 1;
    };
    require(is(Code::Float, 32) || is(Code::Float, 16) || is(Code::Bfloat, 16),
            "tensors must be float32, float16 or bfloat16");
    return is(Code::Float, 32) ? Kind::float32 : is(Code::Float, 16) ? Kind::float16 : Kind::bfloat16;
}

Tensor make_tensor(const Strided& array) {
    require(array.stride(3) == 1, "a tensor's channels must be contiguous");
    Tensor tensor{};
    tensor.data = static_cast<const uint8_t*>(array.data());
    tensor.kind = kind_of(array.dtype());
    for (int axis = 0; axis < 4; ++axis) tensor.shape[axis] = int64_t(array.shape(axis));
    for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] = array.stride(axis) * int64_t(array.itemsize());
    return tensor;
}

Sparsity make_sparsity(const Pattern& pattern, size_t sequences, const Call& call) {
    const auto& [first, opening, dilation, asking, blocks, columns] = pattern;
    const auto require_heads = [&](const auto& array, const Tensor& like) {
        require(array.shape(0) == sequences && int64_t(array.shape(1)) == like.shape[1] && array.size() <= INT32_MAX,
                "a sparse pattern does not match the sequences and the heads");
    };
    require_heads(first, call.keys), require_heads(opening, call.keys);
    Sparsity sparsity{first.data(), opening.data(), int(first.shape(2)), dilation};
    if (asking) require_heads(*asking, call.queries), sparsity.asking = asking->data();
    if (blocks) {
        require_heads(*blocks, call.queries);
        sparsity.blocks = blocks->data();
        sparsity.tiles = int(blocks->shape(2)), sparsity.block_count = int(blocks->shape(3));
    }
    if (columns) {
        const auto& [indices, keys, values] = *columns;
        require_heads(indices, call.queries), require_heads(keys, call.queries), require_heads(values, call.queries);
        require(keys.shape(2) == indices.shape(2) && int64_t(keys.shape(3)) == call.keys.shape[3] &&
                    values.shape(2) == indices.shape(2) && int64_t(values.shape(3)) == call.values.shape[3],
                "the columns' keys and values do not match their indices");
        sparsity.columns = indices.data(), sparsity.column_count = int(indices.shape(2));
        sparsity.column_keys = keys.data(), sparsity.column_values = values.data();
    }
    return sparsity;
}

struct BoundPlan {
    // These keep the memory alive that the plan borrows.
    Slabs slabs;
    ByteArray buffer;
    std::optional<Summaries> summaries;
    std::optional<Programs> key_programs, value_programs;
    Plan plan;

    BoundPlan(const std::string& kernel, Slabs pool, Array<const int32_t> key_table, SpanArray key_spans, int key_width,
              Array<const int32_t> value_table, SpanArray value_spans, int value_width,
              Array<const int32_t, nb::shape<-1, 3>> sequences, int layers, int kv_heads, int window,
              Array<const int32_t> first_visible, ByteArray fetch_buffer, std::optional<Summaries> index,
              bool stored_only, std::optional<Programs> for_keys, std::optional<Programs> for_values, bool is_latent)
        : slabs(std::move(pool)), buffer(fetch_buffer), summaries(std::move(index)), key_programs(std::move(for_keys)),
          value_programs(std::move(for_values)),
          plan(find_kernel(kernel), make_tables(slabs, key_table, key_spans, key_width, true, key_programs),
               make_tables(slabs, value_table, value_spans, value_width, false, value_programs),
               copy_as<Sequence>(sequences), layers, kv_heads, window, copy_as<int32_t>(first_visible),
               {{buffer.data(), buffer.size()}, make_index(slabs, summaries, key_width), stored_only}, is_latent) {}

    void run(int layer, Strided queries, Strided keys, Strided values, float scale, float softcap,
             Array<const float, nb::ndim<1>> sink_logits, Array<float, nb::ndim<4>> output,
             Array<float, nb::ndim<3>> log_sum_exp, int threads, const std::optional<Pattern>& pattern) const {
        const auto matches_queries = [&](const auto& array) {
            return array.shape(0) == queries.shape(0) && array.shape(1) == queries.shape(2) &&
                   array.shape(2) == queries.shape(1);
        };
        require(matches_queries(output) && output.shape(3) == size_t(plan.value_width()),
                "the output must be [rows, tokens, query heads, value width]");
        require(matches_queries(log_sum_exp), "the log-sum-exp must be [rows, tokens, query heads]");
        require(!sink_logits.is_valid() || sink_logits.shape(0) == queries.shape(1),
                "there must be one sink logit for each query head");
        Call call{layer,   make_tensor(queries), make_tensor(keys), make_tensor(values), scale,
                  softcap, sink_logits.data(),   output.data(),     log_sum_exp.data(),  threads};
        std::optional<Sparsity> sparsity;
        if (pattern) call.sparsity = &sparsity.emplace(make_sparsity(*pattern, plan.sequence_count(), call));
        nb::gil_scoped_release unlocked;
        plan.run(call);
    }
};

void bound_tally(const std::string& kernel, Slabs slabs, Array<const int32_t> table, SpanArray spans,
                 Array<const float, nb::ndim<4>> queries, Array<const float, nb::ndim<3>> log_sum_exp,
                 Array<const int32_t, nb::shape<-1, -1, 2>> ranges, float softcap, int kind,
                 Array<float, nb::ndim<2>> output, int threads,
                 std::optional<std::tuple<Array<const int32_t>, SpanArray, int>> values) {
    const size_t heads = queries.shape(0), tokens = queries.shape(1), group = queries.shape(2);
    require(log_sum_exp.shape(0) == heads && log_sum_exp.shape(1) == tokens && log_sum_exp.shape(2) == group &&
                ranges.shape(0) == heads && ranges.shape(1) == tokens && output.shape(0) == heads,
            "the queries, their ranges, their log-sum-exp and the output differ in shape");
    std::optional<Tables> latents;
    if (values) latents = make_tables(slabs, std::get<0>(*values), std::get<1>(*values), std::get<2>(*values), false);
    const Tables keys =
        make_tables(slabs, table, spans, int(queries.shape(3)) - (latents ? latents->width() : 0), true);
    const Kernel chosen = find_kernel(kernel);
    nb::gil_scoped_release unlocked;
    tally(chosen, keys,
          {heads, int(tokens), int(group), queries.data(), log_sum_exp.data(), ranges.data(), softcap, Tally{kind},
           output.data(), output.shape(1), threads, latents ? &*latents : nullptr});
}

void bound_linear(const std::string& kernel, Array<const float> numbers, Array<nb::ro, nb::ndim<2>> weights,
                  Array<float> result, int threads) {
    const size_t outputs = weights.shape(0), inputs = weights.shape(1), rows = inputs ? numbers.size() / inputs : 0;
    require(std::max(inputs, outputs) <= kMaxFeatures && rows <= INT32_MAX && rows * inputs == numbers.size() &&
                rows * outputs == result.size(),
            "the input, the weights and the result differ in shape");
    const Product whole{numbers.data(),
                        static_cast<const uint8_t*>(weights.data()),
                        kind_of(weights.dtype()),
                        int(rows),
                        int(inputs),
                        int(outputs),
                        result.data(),
                        int(outputs)};
    const Kernel chosen = find_kernel(kernel);
    nb::gil_scoped_release unlocked;
    linear(chosen, whole, threads);
}

// Whether the dictionaries' values, one after the other, are these very objects. In Python this takes a tenth of a
// step.
bool have_values(nb::list tables, nb::list values) {
    Py_ssize_t next = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tables.ptr()); ++i) {
        PyObject *table = PyList_GET_ITEM(tables.ptr(), i), *value;
        require(PyDict_Check(table), "a table is no dictionary");
        for (Py_ssize_t place = 0; PyDict_GET_SIZE(table) && PyDict_Next(table, &place, nullptr, &value);)
            if (next == PyList_GET_SIZE(values.ptr()) || value != PyList_GET_ITEM(values.ptr(), next++)) return false;
    }
    return next == PyList_GET_SIZE(values.ptr());
}

void make_tape(Tape* tape, const std::string& kernel, Array<const int64_t, nb::shape<-1, sizeof(Instruction) / 8>> rows,
               Array<const int64_t, nb::shape<sizeof(Pause) / 8>> pause, float scale, float softcap,
               const std::vector<int64_t>& buffer_bytes) {
    new (tape)
        Tape(find_kernel(kernel), copy_as<Instruction>(rows), copy_as<Pause>(pause)[0], scale, softcap, buffer_bytes);
}

void play_through(const BoundPlan& bound, const Tape& tape, int layer, bool is_packed,
                  const std::vector<uintptr_t>& buffers, int threads) {
    tape.play_through(bound.plan, layer, is_packed, buffers, threads);
}

} // namespace
} // namespace kvfold

NB_MODULE(_native, module) {
    using namespace kvfold;
    nb::set_leak_warnings(false); // a model that lives until the interpreter ends still has its tapes
    nb::exception<ReadError>(module, "ReadError", PyExc_OSError);
    module.def("kernel_names", &kernel_names);
    module.def("tally", &bound_tally, "kernel"_a, "slabs"_a, "table"_a, "spans"_a, "queries"_a, "log_sum_exp"_a,
               "ranges"_a, "softcap"_a, "kind"_a, "output"_a.noconvert(), "threads"_a, "latents"_a = nb::none());
    module.def("linear", &bound_linear, "kernel"_a, "numbers"_a, "weights"_a, "result"_a.noconvert(), "threads"_a);
#if defined(_OPENMP)
    module.attr("THREADED") = true;
#else
    module.attr("THREADED") = false;
#endif
    module.def("have_values", &have_values);
    nb::class_<Tape>(module, "Tape")
        .def("__init__", &make_tape)
        .def("play", &Tape::play, nb::call_guard<nb::gil_scoped_release>());
    nb::class_<BoundPlan>(module, "Plan")
        .def(nb::init<const std::string&, Slabs, Array<const int32_t>, SpanArray, int, Array<const int32_t>, SpanArray,
                      int, Array<const int32_t, nb::shape<-1, 3>>, int, int, int, Array<const int32_t>, ByteArray,
                      std::optional<Summaries>, bool, std::optional<Programs>, std::optional<Programs>, bool>(),
             "kernel"_a, "slabs"_a, "key_table"_a, "key_spans"_a, "key_width"_a, "value_table"_a, "value_spans"_a,
             "value_width"_a, "sequences"_a, "layers"_a, "kv_heads"_a, "window"_a, "first_visible"_a.none(), "buffer"_a,
             "summaries"_a.none(), "stored_only"_a, "key_programs"_a = nb::none(), "value_programs"_a = nb::none(),
             "is_latent"_a = false)
        .def("play", &play_through, nb::call_guard<nb::gil_scoped_release>())
        .def("run", &BoundPlan::run, "layer"_a, "queries"_a, "keys"_a, "values"_a, "scale"_a, "softcap"_a,
             "sink_logits"_a.none(), "output"_a.noconvert(), "log_sum_exp"_a.noconvert(), "threads"_a,
             "sparsity"_a = nb::none());
}
