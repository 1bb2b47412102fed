// Checks the linear layer on every kernel, against scalar arithmetic in float64.
#include "decoder/linear.hpp"
#include "support.hpp"

void check_linear(int seed) {
    generator.seed(seed);
    const int rows = one_of({1, 2, 5, 13, 24, 25, 200}), inputs = one_of({16, 112, 208}),
              outputs = one_of({16, 21, 80, 528});
    const Kind kind = Kind{seed % 3};
    const int size = bits_of(kind) / 8;
    Memory weights(size * outputs * inputs);
    std::vector<float> numbers(rows * inputs);
    std::vector<double> matrix, expected;
    for (size_t i = 0; i < weights.size(); i += size) matrix.push_back(put_number(&weights[i], kind, -2));
    for (float& number : numbers) number = between(-1000, 1000) / 999.0f;
    for (int i = 0; i < rows * outputs; ++i) {
        const float* row = &numbers[i / outputs * inputs];
        expected.push_back(std::inner_product(row, row + inputs, &matrix[i % outputs * inputs], 0.0));
    }
    for (const std::string& kernel : float_kernel_names()) {
        std::vector<float> result(rows * outputs, NAN);
        const Weights layer{.data = weights.data(), .kind = kind, .outputs = outputs, .inputs = inputs};
        linear(find_kernel(kernel), numbers.data(), rows, {{layer, result.data()}}, 1 + seed / 3 % 3);
        const auto is_close = [](float actual, double wanted) { return std::abs(actual - wanted) < 2e-5; };
        record(std::equal(result.begin(), result.end(), expected.begin(), is_close),
               "a linear layer with seed " + std::to_string(seed) + " on " + kernel);
    }
}
