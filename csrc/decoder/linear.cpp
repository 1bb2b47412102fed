#include "decoder/linear.hpp"

#include "tasks.hpp"

namespace kvfold {
namespace {

constexpr int kBlockElements = 96 << 10; // of the input; they stay in the L2 cache while the weights go by
constexpr int kLeastBlockRows = 96;      // that pay for transposing the weights
constexpr int64_t kLeastSharedWeights = 1 << 15;
constexpr int64_t kTaskWeights = 1 << 20;

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// A rectangle of one projection's result.
struct Tile {
    const Projection* projection;
    int64_t first_row, end_row, first_output, end_output;
};

void multiply_tile(const Kernel& kernel, const float* input, const Tile& tile) {
    const Weights& weights = tile.projection->weights;
    const Product product{.input = input + tile.first_row * weights.inputs,
                          .weights = weights.row(tile.first_output),
                          .kind = weights.kind,
                          .rows = int(tile.end_row - tile.first_row),
                          .inputs = weights.inputs,
                          .outputs = int(tile.end_output - tile.first_output),
                          .result = tile.projection->result + tile.first_row * weights.outputs + tile.first_output,
                          .result_stride = weights.outputs};
    kernel.multiply(product);
    for (int64_t row = 0; weights.bias && row < product.rows; ++row)
        for (int output = 0; output < product.outputs; ++output)
            product.result[row * weights.outputs + output] += weights.bias[tile.first_output + output];
}

void list_tiles(const Projection& projection, int64_t rows, int threads, std::vector<Tile>& tiles) {
    const int inputs = projection.weights.inputs, outputs = projection.weights.outputs / kCodeBlock * kCodeBlock;
    const int64_t blocks = divide_up(rows, std::clamp(kBlockElements / inputs, kLeastBlockRows, 192));
    // Long runs of weights, which the CPU prefetches best, and equally many for each thread.
    const int step = rows > kFewInputs && outputs >= 256 * threads ? 64 : kCodeBlock;
    const int64_t steps = divide_up(outputs, step);
    const int64_t runs =
        blocks >= 4 * threads ? 1 : threads * divide_up(int64_t{inputs} * outputs, kTaskWeights * threads);
    for (int64_t block = 0; block < blocks; ++block)
        for (int64_t run = 0; run < runs; ++run) {
            const int64_t first = steps * run / runs * step;
            const int64_t end = std::min<int64_t>(steps * (run + 1) / runs * step, outputs);
            if (first < end)
                tiles.push_back({&projection, rows * block / blocks, rows * (block + 1) / blocks, first, end});
        }
}

} // namespace

void Weights::check() const {
    require(kind == Kind::float32 || kind == Kind::float16 || kind == Kind::bfloat16, "weights must be floats");
    require(inputs > 0 && inputs % kCodeBlock == 0 && outputs >= kCodeBlock &&
                std::max(inputs, outputs) <= kMaxFeatures,
            "a linear layer needs a multiple of 16 inputs and at least 16 outputs, and at most 2^20 of each");
}

void linear(const Kernel& kernel, const float* input, int rows, std::initializer_list<Projection> projections,
            int threads) {
    require(threads > 0 && rows >= 0, "the number of rows or threads is out of range");
    int64_t weight_count = 0;
    for (const Projection& projection : projections) {
        projection.weights.check();
        weight_count += int64_t{projection.weights.inputs} * projection.weights.outputs;
    }
    if (rows == 0) return;
    if (weight_count * rows < kLeastSharedWeights) threads = 1;
    std::vector<Tile> tiles;
    for (const Projection& projection : projections) list_tiles(projection, rows, threads, tiles);
    run_tasks(tiles.size(), threads, [&](size_t task) { multiply_tile(kernel, input, tiles[task]); });
    // The kernel takes whole blocks of outputs, so the last block of an odd vocabulary overlaps the one before.
    for (const Projection& projection : projections)
        if (const int outputs = projection.weights.outputs; outputs % kCodeBlock)
            multiply_tile(kernel, input, {&projection, 0, rows, outputs - kCodeBlock, outputs});
}

} // namespace kvfold
