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
#include "tally.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvfold {
namespace {

template <class T, class... Shape> using Array = nb::ndarray<T, nb::device::cpu, nb::c_contig, Shape...>;
using Strided = nb::ndarray<nb::ro, nb::device::cpu, nb::ndim<4>>;
using SlabArray = Array<const uint8_t, nb::ndim<2>>;
using SpanArray = Array<const int32_t, nb::shape<-1, -1, 4>>;
using ByteArray = Array<uint8_t, nb::ndim<1>>;
// The pages, their format and their shelf. A slab that is not in memory adds its shape to that.
using Slabs = std::vector<std::tuple<SlabArray, std::array<int32_t, 5>, std::array<int32_t, 6>>>;
// The rule, the table of summaries, what they summarise, scratch memory, and the kept tokens' tags and records.
using Summaries = std::tuple<std::array<int32_t, 5>, Array<const int32_t>, Array<const int32_t, nb::shape<-1, 3>>,
                             ByteArray, Array<int32_t, nb::ndim<2>>, Array<uint8_t, nb::ndim<3>>>;

template <class T, class Source> std::vector<T> copy_as(const Source& array) {
    const auto* first = reinterpret_cast<const T*>(array.data());
    return array.is_valid() ? std::vector<T>(first, first + array.nbytes() / sizeof(T)) : std::vector<T>();
}

std::vector<Slab> make_slabs(const Slabs& arrays) {
    std::vector<Slab> slabs;
    for (const auto& [array, format, shelf] : arrays) {
        const bool in_memory = Place{shelf[0]} == Place::memory;
        slabs.push_back({array.data(),
                         in_memory ? int64_t(array.shape(0)) : shelf[4],
                         in_memory ? int64_t(array.shape(1)) : shelf[5],
                         {Kind{format[0]}, format[1], format[2], format[3], format[4]},
                         {Place{shelf[0]}, shelf[1], shelf[2], shelf[3]}});
    }
    return slabs;
}

Tables make_tables(const Slabs& slabs, const Array<const int32_t>& table, const SpanArray& spans, int width,
                   bool are_keys) {
    return {make_slabs(slabs), copy_as<int32_t>(table), copy_as<Span>(spans), int(spans.shape(1)), width, are_keys};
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

Tensor make_tensor(const Strided& array) {
    using Code = nb::dlpack::dtype_code;
    const auto is = [type = array.dtype()](Code code, int bits) {
        return type.code == uint8_t(code) && type.bits == bits && type.lanes == 1;
    };
    require(is(Code::Float, 32) || is(Code::Float, 16) || is(Code::Bfloat, 16),
            "tensors must be float32, float16 or bfloat16");
    require(array.stride(3) == 1, "a tensor's channels must be contiguous");
    Tensor tensor{};
    tensor.data = static_cast<const uint8_t*>(array.data());
    tensor.kind = is(Code::Float, 32) ? Kind::float32 : is(Code::Float, 16) ? Kind::float16 : Kind::bfloat16;
    for (int axis = 0; axis < 4; ++axis) tensor.shape[axis] = int64_t(array.shape(axis));
    for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] = array.stride(axis) * int64_t(array.itemsize());
    return tensor;
}

struct BoundPlan {
    // These keep the memory alive that the plan borrows.
    Slabs slabs;
    ByteArray buffer;
    std::optional<Summaries> summaries;
    Plan plan;

    BoundPlan(const std::string& kernel, Slabs pool, Array<const int32_t> key_table, SpanArray key_spans, int key_width,
              Array<const int32_t> value_table, SpanArray value_spans, int value_width,
              Array<const int32_t, nb::shape<-1, 3>> sequences, int layers, int kv_heads, int window,
              Array<const int32_t> first_visible, ByteArray fetch_buffer, std::optional<Summaries> index,
              bool stored_only)
        : slabs(std::move(pool)), buffer(fetch_buffer), summaries(std::move(index)),
          plan(find_kernel(kernel), make_tables(slabs, key_table, key_spans, key_width, true),
               make_tables(slabs, value_table, value_spans, value_width, false), copy_as<Sequence>(sequences), layers,
               kv_heads, window, copy_as<int32_t>(first_visible),
               {{buffer.data(), buffer.size()}, make_index(slabs, summaries, key_width), stored_only}) {}

    void run(int layer, Strided queries, Strided keys, Strided values, float scale, float softcap,
             Array<const float, nb::ndim<1>> sink_logits, Array<float, nb::ndim<4>> output,
             Array<float, nb::ndim<3>> log_sum_exp, int threads) const {
        const auto matches_queries = [&](const auto& array) {
            return array.shape(0) == queries.shape(0) && array.shape(1) == queries.shape(2) &&
                   array.shape(2) == queries.shape(1);
        };
        require(matches_queries(output) && output.shape(3) == size_t(plan.value_width()),
                "the output must be [rows, tokens, query heads, value width]");
        require(matches_queries(log_sum_exp), "the log-sum-exp must be [rows, tokens, query heads]");
        require(!sink_logits.is_valid() || sink_logits.shape(0) == queries.shape(1),
                "there must be one sink logit for each query head");
        const Call call{layer,   make_tensor(queries), make_tensor(keys), make_tensor(values), scale,
                        softcap, sink_logits.data(),   output.data(),     log_sum_exp.data(),  threads};
        nb::gil_scoped_release unlocked;
        plan.run(call);
    }
};

void bound_tally(const std::string& kernel, Slabs slabs, Array<const int32_t> table, SpanArray spans,
                 Array<const float, nb::ndim<4>> queries, Array<const float, nb::ndim<3>> log_sum_exp,
                 Array<const int32_t, nb::shape<-1, -1, 2>> ranges, float softcap, int kind,
                 Array<float, nb::ndim<2>> output, int threads) {
    const size_t heads = queries.shape(0), tokens = queries.shape(1), group = queries.shape(2);
    require(log_sum_exp.shape(0) == heads && log_sum_exp.shape(1) == tokens && log_sum_exp.shape(2) == group &&
                ranges.shape(0) == heads && ranges.shape(1) == tokens && output.shape(0) == heads,
            "the queries, their ranges, their log-sum-exp and the output differ in shape");
    const Tables keys = make_tables(slabs, table, spans, int(queries.shape(3)), true);
    const Kernel chosen = find_kernel(kernel);
    nb::gil_scoped_release unlocked;
    tally(chosen, keys,
          {heads, int(tokens), int(group), queries.data(), log_sum_exp.data(), ranges.data(), softcap, Tally{kind},
           output.data(), output.shape(1), threads});
}

} // namespace
} // namespace kvfold

NB_MODULE(_native, module) {
    using namespace kvfold;
    nb::exception<ReadError>(module, "ReadError", PyExc_OSError);
    module.def("kernel_names", &kernel_names);
    module.def("tally", &bound_tally, "kernel"_a, "slabs"_a, "table"_a, "spans"_a, "queries"_a, "log_sum_exp"_a,
               "ranges"_a, "softcap"_a, "kind"_a, "output"_a.noconvert(), "threads"_a);
#if defined(_OPENMP)
    module.attr("THREADED") = true;
#else
    module.attr("THREADED") = false;
#endif
    nb::class_<BoundPlan>(module, "Plan")
        .def(nb::init<const std::string&, Slabs, Array<const int32_t>, SpanArray, int, Array<const int32_t>, SpanArray,
                      int, Array<const int32_t, nb::shape<-1, 3>>, int, int, int, Array<const int32_t>, ByteArray,
                      std::optional<Summaries>, bool>(),
             "kernel"_a, "slabs"_a, "key_table"_a, "key_spans"_a, "key_width"_a, "value_table"_a, "value_spans"_a,
             "value_width"_a, "sequences"_a, "layers"_a, "kv_heads"_a, "window"_a, "first_visible"_a.none(), "buffer"_a,
             "summaries"_a.none(), "stored_only"_a)
        .def("run", &BoundPlan::run, "layer"_a, "queries"_a, "keys"_a, "values"_a, "scale"_a, "softcap"_a,
             "sink_logits"_a.none(), "output"_a.noconvert(), "log_sum_exp"_a.noconvert(), "threads"_a);
}
