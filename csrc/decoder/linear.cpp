#include "decoder/linear.hpp"

#include <bit>
#include <memory>

#include "tasks.hpp"

namespace kvfold {
namespace {

constexpr int kBlockElements = 96 << 10; // of the input; they stay in the L2 cache while the weights go by
constexpr int kLeastBlockRows = 96;      // that pay for transposing the weights
constexpr int64_t kLeastSharedWeights = 1 << 15;
constexpr int64_t kTaskWeights = 1 << 20;

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// A rectangle of one projection's result.
struct Block {
    const Projection* projection;
    int64_t first_row, end_row, first_output, end_output;
};

// The input in 8 bits, made once for all the projections that need it in the same basis.
class QuantizedInput {
  public:
    void prepare(const Kernel& kernel, const float* input, int64_t rows, const Weights& weights, int threads) {
        auto& groups = groups_[weights.is_rotated];
        if (groups) return;
        const int64_t row_groups = weights.inputs / kGroupInputs;
        groups.reset(new InputGroup[rows * row_groups]);
        run_ranges(rows * row_groups, kGroupInputs, threads, [&](int64_t first, int64_t end) {
            kernel.weights->quantize_input(input + first * kGroupInputs, (end - first) * kGroupInputs,
                                           weights.is_rotated, &groups[first]);
        });
    }

    const InputGroup* row(const Weights& weights, int64_t index) const {
        return &groups_[weights.is_rotated][index * (weights.inputs / kGroupInputs)];
    }

  private:
    std::unique_ptr<InputGroup[]> groups_[2];
};

void multiply_block(const Kernel& kernel, const float* input, const QuantizedInput& quantized, const Block& block) {
    const Weights& weights = block.projection->weights;
    const int rows = int(block.end_row - block.first_row), outputs = int(block.end_output - block.first_output);
    float* result = block.projection->result + block.first_row * weights.outputs + block.first_output;
    if (weights.format)
        kernel.weights->multiply({.input = quantized.row(weights, block.first_row),
                                  .tiles = weights.row(block.first_output),
                                  .format = *weights.format,
                                  .rows = rows,
                                  .inputs = weights.inputs,
                                  .outputs = outputs,
                                  .result = result,
                                  .result_stride = weights.outputs});
    else
        kernel.multiply({.input = input + block.first_row * weights.inputs,
                         .weights = weights.row(block.first_output),
                         .kind = weights.kind,
                         .rows = rows,
                         .inputs = weights.inputs,
                         .outputs = outputs,
                         .result = result,
                         .result_stride = weights.outputs});
    for (int64_t row = 0; weights.bias && row < rows; ++row)
        for (int output = 0; output < outputs; ++output)
            result[row * weights.outputs + output] += weights.bias[block.first_output + output];
}

// `threads` are those that the projection is to keep busy.
void list_blocks(const Projection& projection, RowRange range, int threads, std::vector<Block>& blocks) {
    const Weights& weights = projection.weights;
    const int64_t rows = range.end - range.begin;
    const int outputs = weights.format ? weights.outputs : weights.outputs / kCodeBlock * kCodeBlock;
    const int64_t row_blocks = divide_up(
        rows, weights.format ? kMostProductRows : std::clamp(kBlockElements / weights.inputs, kLeastBlockRows, 192));
    // Long runs of weights, which the CPU prefetches best, and equally many for each thread.
    const int step = rows > kFewInputs && outputs >= 256 * threads ? 64 : kCodeBlock;
    const int64_t steps = divide_up(outputs, step);
    const int64_t runs = threads * divide_up(int64_t{weights.inputs} * outputs, kTaskWeights * threads);
    for (int64_t block = 0; block < row_blocks; ++block)
        for (int64_t run = 0; run < runs; ++run) {
            const int64_t first = steps * run / runs * step;
            const int64_t end = std::min<int64_t>(steps * (run + 1) / runs * step, outputs);
            if (first < end)
                blocks.push_back({&projection, range.begin + rows * block / row_blocks,
                                  range.begin + rows * (block + 1) / row_blocks, first, end});
        }
}

} // namespace

const uint8_t* Weights::row(int64_t output) const {
    if (format) return data + output / kTileOutputs * tile_bytes(*format, inputs);
    return data + output * inputs * (kind == Kind::float32 ? 4 : 2);
}

void Weights::check() const {
    require(format || kind == Kind::float32 || kind == Kind::float16 || kind == Kind::bfloat16,
            "weights must be floats");
    require(inputs > 0 && outputs > 0 && std::max(inputs, outputs) <= kMaxFeatures,
            "a linear layer has at most 2^20 inputs and outputs");
    require(inputs % (format ? kGroupInputs : kCodeBlock) == 0,
            "a linear layer needs a multiple of 16 inputs, or of 32 if it is quantised");
}

void Weights::check(int expected_outputs, int expected_inputs) const {
    check();
    require(outputs == expected_outputs && inputs == expected_inputs, "a linear layer does not fit its neighbours");
}

Weights Weights::slice(int first, int count) const {
    Weights part = *this;
    part.data = row(first), part.outputs = count, part.bias = bias ? bias + first : nullptr;
    return part;
}

void linear(const Kernel& kernel, const float* input, int rows, std::span<const Projection> projections, int threads) {
    require(threads > 0 && rows >= 0, "the number of rows or threads is out of range");
    const auto rows_of = [rows](const Projection& projection) { return projection.rows.value_or(RowRange{0, rows}); };
    const auto products_of = [&](const Projection& projection) {
        const auto [begin, end] = rows_of(projection);
        return int64_t{end - begin} * projection.weights.inputs * projection.weights.outputs;
    };
    int64_t products = 0;
    for (const Projection& projection : projections) {
        projection.weights.check();
        require(projection.weights.format || projection.weights.outputs >= kCodeBlock,
                "a linear layer needs 16 outputs");
        products += products_of(projection);
    }
    if (products == 0) return;
    if (products < kLeastSharedWeights) threads = 1;
    std::vector<Block> blocks;
    QuantizedInput quantized;
    for (const Projection& projection : projections) {
        if (projection.weights.format) quantized.prepare(kernel, input, rows, projection.weights, threads);
        // One of many experts need not be cut into a piece for every thread.
        const uint64_t pieces = divide_up(products_of(projection) * kTasksPerThread * threads, products);
        list_blocks(projection, rows_of(projection), std::min<int>(std::bit_ceil(pieces), threads), blocks);
    }
    run_tasks(blocks.size(), threads, [&](size_t task) { multiply_block(kernel, input, quantized, blocks[task]); });
    // The float kernel takes 16 outputs at a time, so the last 16 of an odd vocabulary overlap those before.
    for (const Projection& projection : projections)
        if (const int outputs = projection.weights.outputs; outputs % kCodeBlock && !projection.weights.format)
            multiply_block(
                kernel, input, quantized,
                {&projection, rows_of(projection).begin, rows_of(projection).end, outputs - kCodeBlock, outputs});
}

} // namespace kvfold
