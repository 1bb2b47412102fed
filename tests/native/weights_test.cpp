// Checks quantised weights on every kernel: GGUF's blocks, the quantiser, integer products, and experts.
#include <sys/mman.h>
#include <unistd.h>

#include <bit>

#include "decoder/experts.hpp"
#include "support.hpp"
#include "weights/convert.hpp"

namespace {

using Vector = std::vector<double>;

// Its tiles are an allocation of their own, so that AddressSanitizer sees any access past them.
struct Tiles {
    Memory memory;
    Weights weights;

    Tiles(WeightFormat format, bool is_rotated, int outputs, int inputs)
        : memory((outputs + kTileOutputs - 1) / kTileOutputs * tile_bytes(format, inputs), 0xff),
          weights{memory.data(), Kind::float32, outputs, inputs, nullptr, format, is_rotated} {}

    std::vector<float> widened(const Kernel& kernel) const {
        std::vector<float> rows(weights.outputs * weights.inputs, NAN);
        widen_rows(kernel, weights, 0, weights.outputs, rows.data());
        return rows;
    }
};

std::vector<float> uniform(size_t count, float peak) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = between(-10000, 10000) * peak / 10000;
    return numbers;
}

Weights float_weights(const std::vector<float>& numbers, int inputs) {
    return {reinterpret_cast<const uint8_t*>(numbers.data()), Kind::float32, int(numbers.size() / inputs), inputs};
}

// Appends a random block, laid out as in ggml-common.h, and its values. Extreme codes show any sum that overflows.
void append_block(WeightFormat format, bool is_extreme, Memory& bytes, Vector& values) {
    const int bits = code_bits(format), count = has_nested_scales(format) ? 256 : 32;
    Memory block(gguf_row_bytes(format, count));
    const double factor = put_number(&block[format == WeightFormat::q6_k ? 208 : 0], Kind::float16, -8);
    const bool has_offsets = format == WeightFormat::q4_k || format == WeightFormat::q5_k;
    const double offset_factor = has_offsets ? put_number(&block[2], Kind::float16, -6) : 0;
    for (int i = 0, scale = 0, offset = 0; i < count; ++i) {
        const int code = !is_extreme ? between(0, (1 << bits) - 1) : bits == 8 ? 128 : (1 << bits) - 1, group = i / 32;
        if (format == WeightFormat::q8_0) {
            block[2 + i] = code;
            values.push_back(factor * int8_t(code));
        } else if (format == WeightFormat::q4_0) {
            block[2 + i % 16] |= code << i / 16 * 4;
            values.push_back(factor * (code - 8));
        } else if (format == WeightFormat::q6_k) {
            if (i % 16 == 0) block[192 + i / 16] = scale = between(-128, 127);
            block[i / 128 * 64 + i % 64] |= (code & 15) << i % 128 / 64 * 4;
            block[128 + i / 128 * 32 + i % 32] |= code >> 4 << group % 4 * 2;
            values.push_back(factor * scale * (code - 32));
        } else {
            if (i % 32 == 0) {
                scale = between(0, 63), offset = between(0, 63);
                if (group < 4) block[4 + group] = scale, block[8 + group] = offset;
                else {
                    block[8 + group] = (scale & 15) | (offset & 15) << 4;
                    block[group] |= scale >> 4 << 6, block[4 + group] |= offset >> 4 << 6;
                }
            }
            if (bits == 5) block[16 + i % 32] |= code >> 4 << group;
            block[(bits == 5 ? 48 : 16) + i / 64 * 32 + i % 32] |= (code & 15) << group % 2 * 4;
            values.push_back(factor * scale * code - offset_factor * offset);
        }
    }
    bytes.insert(bytes.end(), block.begin(), block.end());
}

// Activations that 8 bits hold exactly, after the rotation if there is one.
std::vector<float> exact_input(int count, bool is_rotated, bool is_extreme) {
    std::vector<float> input(count);
    for (int first = 0; first < count; first += kGroupInputs) {
        const int peak = one_of({-127, 127});
        int codes[kGroupInputs];
        const int at_peak = 2 * between(0, kGroupInputs / 2 - 1);
        for (int i = 0; i < kGroupInputs; i += 2) { // neither a code nor the sum of a pair passes the peak
            const int sum = is_extreme || i == at_peak ? peak : between(-127, 127);
            codes[i] = between(std::max(-127, sum - 127), std::min(127, sum + 127)), codes[i + 1] = sum - codes[i];
        }
        const float scale = between(0, 9) ? between(1, 16) / 1024.0f : 0;
        for (unsigned i = 0; i < kGroupInputs; ++i) {
            int sum = is_rotated ? 0 : codes[i];
            for (unsigned j = 0; is_rotated && j < kGroupInputs; ++j)
                sum += std::popcount(i & j) % 2 ? -codes[j] : codes[j];
            input[first + i] = sum * scale;
        }
    }
    return input;
}

bool multiplies_right(const Kernel& kernel, const Weights& weights, const std::vector<float>& matrix, int rows,
                      bool is_extreme) {
    const int inputs = weights.inputs, outputs = weights.outputs;
    const std::vector<float> input = exact_input(rows * inputs, weights.is_rotated, is_extreme);
    std::vector<float> result(rows * outputs, NAN);
    linear(kernel, input.data(), rows, {{weights, result.data()}}, one_of({1, 1, 2, 16}));
    for (int i = 0; i < rows * outputs; ++i) {
        double expected = 0, magnitude = 0;
        for (int k = 0; k < inputs; ++k) {
            const double term = double{input[i / outputs * inputs + k]} * matrix[i % outputs * inputs + k];
            expected += term, magnitude += std::abs(term);
        }
        if (!(std::abs(result[i] - expected) <= 1e-5 * magnitude)) return false;
    }
    return true;
}

// Many rows go with a small matrix, to keep an emulator quick.
int rows_for(int seed, int weight_count) {
    return seed / 5 % 2 == 0 ? 1 : weight_count <= 5000 ? one_of({9, 15, 129}) : between(2, 7);
}

// Pages that can be made unreadable.
struct Mapping {
    size_t size;
    uint8_t* data;

    explicit Mapping(size_t size)
        : size(size),
          data(static_cast<uint8_t*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    }
    ~Mapping() { munmap(data, size); }

    // Reading a whole page of these outputs then ends the process, and the rest of them is NaN.
    void forbid(const Weights& weights, int first_output, int end_output) const {
        const size_t page = sysconf(_SC_PAGESIZE), begin = weights.row(first_output) - data,
                     end = weights.row(end_output) - data, first_page = (begin + page - 1) / page;
        std::memset(data + begin, 0xff, end - begin);
        if (first_page < end / page) mprotect(data + first_page * page, (end / page - first_page) * page, PROT_NONE);
    }
};

} // namespace

void check_gguf_blocks(int seed) {
    generator.seed(seed);
    const WeightFormat format{seed % 5};
    const bool is_extreme = seed / 10 % 2;
    const int outputs = one_of({1, 16, 19, 50}),
              inputs = has_nested_scales(format) ? one_of({256, 256, 1280}) : one_of({32, 96, 1056});
    Memory blocks;
    Vector values;
    while (values.size() < size_t(outputs) * inputs) append_block(format, is_extreme, blocks, values);
    blocks.shrink_to_fit();
    const Tiles tiles(format, false, outputs, inputs);
    repack_gguf(blocks.data(), tiles.weights, 1 + seed % 2);
    for (const std::string& name : kernel_names()) {
        const Kernel kernel = find_kernel(name);
        const std::vector<float> widened = tiles.widened(kernel);
        const std::string which = " with seed " + std::to_string(seed) + " on " + name;
        record(std::equal(widened.begin(), widened.end(), values.begin()), "the values of GGUF's blocks" + which);
        record(multiplies_right(kernel, tiles.weights, widened, rows_for(seed, outputs * inputs), is_extreme),
               "a product with GGUF's blocks" + which);
    }
}

void check_quantizer(int seed) {
    generator.seed(seed);
    const WeightFormat format{seed % 5};
    const int outputs = one_of({1, 16, 21, 37}), inputs = one_of({32, 96, 288}), block = one_of({0, 0, 64});
    const float peak = one_of({0.01f, 1.0f, 100.0f});
    const std::vector<float> source = uniform(outputs * inputs, peak);
    std::vector<float> factor = uniform(inputs * block, 0.01f); // a little feedback, which adds little error
    for (int input = 0; block && input < inputs; ++input) factor[input * block + input % block] = 1;
    for (const std::string& name : kernel_names()) {
        const Kernel kernel = find_kernel(name);
        const Tiles tiles(format, seed / 10 % 2, outputs, inputs);
        quantize(kernel, float_weights(source, inputs), tiles.weights, {block ? factor.data() : nullptr, block},
                 1 + seed % 2);
        const std::vector<float> widened = tiles.widened(kernel);
        double error = 0, energy = 0;
        for (size_t i = 0; i < source.size(); ++i)
            error += std::pow(widened[i] - source[i], 2), energy += std::pow(source[i], 2);
        // Even steps leave 2^-bits of a uniform distribution, and about 1.4 times that once it is rotated.
        const double bound = (tiles.weights.is_rotated ? 1.7 : 1.3) / (1 << code_bits(format));
        const std::string which = " with seed " + std::to_string(seed) + " on " + name;
        record(std::sqrt(error / energy) < bound, "the quantiser's error" + which);
        record(multiplies_right(kernel, tiles.weights, widened, rows_for(seed, outputs * inputs), false),
               "a product with quantised weights" + which);
    }
}

// The mixture must be the weighted sum of its experts, each run alone on one token.
void check_experts(int seed) {
    constexpr int kHidden = 128, kWidth = 64, kCount = 5, kTopK = 2, kUnchosen = 2;
    generator.seed(seed);
    const int tokens = seed % 2 ? 1 : 7;
    const std::optional<WeightFormat> format = seed < 5 ? std::optional(WeightFormat{seed}) : std::nullopt;
    std::vector<float> router = uniform(kCount * kHidden, 0.2f), input = uniform(tokens * kHidden, 1);
    router[kUnchosen * kHidden] = -100;
    for (int token = 0; token < tokens; ++token) input[token * kHidden] = 1;

    std::deque<Mapping> mappings;
    const auto stack = [&](int outputs, int inputs) {
        const std::vector<float> source = uniform(outputs * inputs, 0.2f);
        const Mapping& mapping = mappings.emplace_back(kCount * sizeof(float) * source.size());
        const Weights weights{mapping.data, Kind::float32, kCount * outputs, inputs, nullptr, format, true};
        if (format)
            quantize(find_kernel(kernel_names()[0]), float_weights(source, inputs), weights.slice(0, outputs), {}, 1);
        else std::memcpy(mapping.data, source.data(), sizeof(float) * source.size());
        // The other experts have the same tiles in other orders, as quantising takes long in an emulator.
        const uint8_t* end = weights.row(outputs);
        for (int expert = 1; expert < kCount; ++expert)
            std::rotate_copy(weights.data, weights.row(expert * kTileOutputs), end,
                             mapping.data + expert * (end - weights.data));
        mapping.forbid(weights, kUnchosen * outputs, (kUnchosen + 1) * outputs);
        return weights;
    };
    const Experts experts{.router = float_weights(router, kHidden),
                          .gate_up = stack(2 * kWidth, kHidden),
                          .down = stack(kHidden, kWidth),
                          .activation = Activation::silu,
                          .top_k = kTopK,
                          .renormalises = true};
    experts.check(kHidden);
    for (const std::string& name : kernel_names()) {
        const Kernel kernel = find_kernel(name);
        MlpBuffers buffers;
        std::vector<float> actual = input;
        experts.run(kernel, actual.data(), tokens, buffers, seed % 3 ? 16 : 1);
        double error = 0, energy = 0;
        for (int token = 0; token < tokens; ++token) {
            const float* row = &input[token * kHidden];
            std::vector<std::pair<double, int>> ranked;
            for (int expert = 0; expert < kCount; ++expert)
                ranked.emplace_back(std::exp(std::inner_product(row, row + kHidden, &router[expert * kHidden], 0.0)),
                                    expert);
            std::sort(ranked.rbegin(), ranked.rend());
            Vector expected(kHidden);
            for (const auto& [weight, expert] : {ranked[0], ranked[1]}) {
                std::vector<float> output(row, row + kHidden);
                experts.expert(expert).run(kernel, output.data(), 1, buffers, 1);
                for (int i = 0; i < kHidden; ++i)
                    expected[i] += output[i] * weight / (ranked[0].first + ranked[1].first);
            }
            for (int i = 0; i < kHidden; ++i)
                error += std::pow(actual[token * kHidden + i] - expected[i], 2), energy += std::pow(expected[i], 2);
        }
        record(error < 1e-6 * energy, "experts with seed " + std::to_string(seed) + " on " + name);
    }
}
