// Weight matrices, their conversions and the linear layer, for Python.
#include "python/bindings.hpp"
#include "weights/convert.hpp"

namespace kvfold {
namespace {

using Matrix = Array<nb::ro, nb::ndim<2>>;
using ByteRows = Array<const uint8_t, nb::ndim<2>>;
using FloatRows = Array<float, nb::ndim<2>>;

HeldWeights hold(const Weights& weights, nb::object data, const Vector& bias) {
    weights.check();
    require(!bias.is_valid() || bias.size() == size_t(weights.outputs), "a bias needs an entry for each output");
    return {weights, {std::move(data), owner_of(bias)}};
}

void make_floats(HeldWeights* self, Matrix matrix, Vector bias) {
    require(std::max(matrix.shape(0), matrix.shape(1)) <= kMaxFeatures, "a linear layer has at most 2^20 features");
    const Weights weights{.data = static_cast<const uint8_t*>(matrix.data()),
                          .kind = kind_of(matrix.dtype()),
                          .outputs = int(matrix.shape(0)),
                          .inputs = int(matrix.shape(1)),
                          .bias = bias.data()};
    new (self) HeldWeights(hold(weights, owner_of(matrix), bias));
}

HeldWeights make_tiled(ByteRows tiles, WeightFormat format, bool is_rotated, int outputs, int inputs, Vector bias) {
    const Weights weights{.data = tiles.data(),
                          .outputs = outputs,
                          .inputs = inputs,
                          .bias = bias.data(),
                          .format = format,
                          .is_rotated = is_rotated};
    HeldWeights held = hold(weights, owner_of(tiles), bias);
    require(int64_t(tiles.shape(0)) == (outputs + kTileOutputs - 1) / kTileOutputs &&
                int64_t(tiles.shape(1)) == tile_bytes(format, inputs),
            "the tiles do not match the shape");
    return held;
}

void run_linear(const std::string& kernel, Array<const float> input, const HeldWeights& held, Array<float> result,
                int threads) {
    const Weights& weights = held.value;
    const size_t rows = input.size() / weights.inputs;
    require(rows <= INT32_MAX && rows * weights.inputs == input.size() && rows * weights.outputs == result.size(),
            "the input, the weights and the result differ in shape");
    const Kernel chosen = find_kernel(kernel);
    nb::gil_scoped_release unlocked;
    linear(chosen, input.data(), int(rows), {{weights, result.data()}}, threads);
}

void run_quantize(const std::string& kernel, const HeldWeights& source, const HeldWeights& target,
                  Array<const float, nb::ndim<2>> feedback, int threads) {
    require(!feedback.is_valid() || feedback.shape(0) == size_t(source.value.inputs), "feedback has a row an input");
    const Kernel chosen = find_kernel(kernel);
    const Feedback blocks{.factor = feedback.data(), .block = feedback.is_valid() ? int(feedback.shape(1)) : 0};
    nb::gil_scoped_release unlocked;
    quantize(chosen, source.value, target.value, blocks, threads);
}

void run_repack(ByteRows rows, const HeldWeights& target, int threads) {
    const Weights& weights = target.value;
    require(weights.format && rows.shape(0) == size_t(weights.outputs) &&
                int64_t(rows.shape(1)) == gguf_row_bytes(*weights.format, weights.inputs),
            "the blocks do not match the shape");
    nb::gil_scoped_release unlocked;
    repack_gguf(rows.data(), weights, threads);
}

// Consecutive ids share the work on their tile.
void run_widen(const std::string& kernel, const HeldWeights& held, Int64s row_ids, FloatRows result, int threads) {
    const Weights& weights = held.value;
    require(result.shape(0) == row_ids.size() && result.shape(1) == size_t(weights.inputs),
            "the result has another shape");
    const int64_t* ids = row_ids.data();
    std::vector<size_t> starts;
    for (size_t i = 0; i < row_ids.size(); ++i) {
        if (ids[i] < 0 || ids[i] >= weights.outputs) throw std::out_of_range("a token id is not in the vocabulary");
        if (i == 0 || ids[i] != ids[i - 1] + 1 || ids[i] % kTileOutputs == 0) starts.push_back(i);
    }
    starts.push_back(row_ids.size());
    const Kernel chosen = find_kernel(kernel);
    nb::gil_scoped_release unlocked;
    run_tasks(starts.size() - 1, starts.size() > 8 ? threads : 1, [&](size_t run) {
        const size_t first = starts[run];
        widen_rows(chosen, weights, ids[first], int(starts[run + 1] - first), result.data() + first * weights.inputs);
    });
}

} // namespace

void bind_weights(nb::module_& module) {
    nb::enum_<WeightFormat>(module, "WeightFormat")
        .value("q8_0", WeightFormat::q8_0)
        .value("q4_0", WeightFormat::q4_0)
        .value("q4_k", WeightFormat::q4_k)
        .value("q5_k", WeightFormat::q5_k)
        .value("q6_k", WeightFormat::q6_k);
    nb::class_<HeldWeights>(module, "Weights")
        .def("__init__", &make_floats, "matrix"_a.noconvert(), "bias"_a.noconvert().none() = nb::none())
        .def_static("tiled", &make_tiled, "tiles"_a.noconvert(), nb::kw_only(), "format"_a, "is_rotated"_a, "outputs"_a,
                    "inputs"_a, "bias"_a.noconvert().none() = nb::none());
    module.def("linear", &run_linear, "kernel"_a, "input"_a, "weights"_a, "result"_a.noconvert(), "threads"_a);
    module.def("quantize", &run_quantize, "kernel"_a, nb::kw_only(), "source"_a, "target"_a, "feedback"_a.none(),
               "threads"_a);
    module.def("repack_gguf", &run_repack, "rows"_a, nb::kw_only(), "target"_a, "threads"_a);
    module.def("widen_rows", &run_widen, "kernel"_a, "weights"_a, "row_ids"_a, "result"_a.noconvert(), "threads"_a);
}

} // namespace kvfold
