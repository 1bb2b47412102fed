// Checks that the work of real models' layers divides evenly over 16 threads, on a machine with any number of cores.
//
// The kernel here computes nothing, and only notes the size of each task. A team with no thread but its leader runs the
// tasks in the order in which 16 threads would claim them.
#include <chrono>
#include <map>

#include "decoder/mlp.hpp"
#include "support.hpp"
#include "tasks.hpp"

namespace {

constexpr int kThreads = 16;

std::map<std::string, std::vector<double>> rounds;

const WeightKernel kNotingWeights{.quantize_input = [](const float*, int64_t count, bool,
                                                       InputGroup*) { rounds["rounding the input"].push_back(count); },
                                  .multiply =
                                      [](const IntegerProduct& product) {
                                          rounds["products of " + std::to_string(product.inputs)].push_back(
                                              double(product.rows) * product.outputs);
                                      }};

const Kernel kNoting{
    .attend =
        [](const Task& task) {
            double keys = 0;
            for (int piece = 0; piece < task.key_pieces; ++piece) keys += task.keys[piece].count;
            rounds["attention"].push_back(keys * (task.query_count + 4));
        },
    .multiply =
        [](const Product& product) {
            rounds["products of " + std::to_string(product.inputs)].push_back(double(product.rows) * product.outputs);
        },
    .apply_gate = [](Activation, float*, const float*, int64_t count) { rounds["the gate"].push_back(count); },
    .weights = &kNotingWeights};

// In each round of `run`, the threads must be busy for this share of the time, when each task goes to the first that
// is free. Elementwise tasks of a few microseconds are not worth dividing.
void check_busy(const std::string& what, double least_share, const std::function<void()>& run) {
    rounds.clear();
    Team::run(1, run);
    record(!rounds.empty(), "no tasks in " + what);
    for (const auto& [round, sizes] : rounds) {
        double ends[kThreads] = {};
        for (const double size : sizes) *std::min_element(ends, ends + kThreads) += size;
        const double longest = *std::max_element(ends, ends + kThreads);
        const double share = std::accumulate(ends, ends + kThreads, 0.0) / (kThreads * longest);
        const bool is_brief = (round == "the gate" || round == "rounding the input") && longest <= 16384;
        record(is_brief || share >= least_share, what + ", " + round + ": busy for " + std::to_string(share));
    }
}

Weights unread(int outputs, int inputs, std::optional<WeightFormat> format) {
    static const uint8_t nothing = 0;
    return {&nothing, Kind::bfloat16, outputs, inputs, nullptr, format};
}

void check_projections(int hidden, int kv_width, int rows, std::optional<WeightFormat> format, double least_share) {
    const Activations numbers(rows, hidden);
    const Weights query = unread(hidden, hidden, format), key = unread(kv_width, hidden, format);
    const std::string what = std::to_string(rows) + " rows of " + std::to_string(hidden);
    check_busy("QKV for " + what, least_share, [&] {
        linear(kNoting, numbers[0], rows, {{query, numbers[0]}, {key, numbers[0]}, {key, numbers[0]}}, kThreads);
    });
    check_busy("the output projection for " + what, least_share,
               [&] { linear(kNoting, numbers[0], rows, {{query, numbers[0]}}, kThreads); });
}

// `counts` are the rows of each expert.
void check_mlps(int hidden, int width, const std::vector<int>& counts, std::optional<WeightFormat> format,
                double least_share) {
    const Mlp mlp{unread(width, hidden, format), unread(width, hidden, format), unread(hidden, width, format)};
    std::vector<MlpRows> mlps;
    int rows = 0;
    for (const int count : counts) mlps.push_back({mlp, {rows, rows += count}});
    const Activations numbers(rows, hidden);
    MlpBuffers buffers;
    check_busy(std::to_string(counts.size()) + " MLPs for " + std::to_string(rows) + " rows of " +
                   std::to_string(hidden),
               least_share, [&] { run_mlps(kNoting, mlps, numbers[0], buffers, kThreads); });
}

void check_attention(int kv_heads, int stored, int tokens, double least_share) {
    constexpr int kQueryHeads = 32, kWidth = 16, kPageTokens = 64;
    const Memory page(kPageTokens * (kWidth / 2 + 4));
    const Slab slab{page.data(), 1, int64_t(page.size()), {Kind::rows, 4, kPageTokens, kWidth, kWidth}};
    const std::vector<int32_t> table(stored / kPageTokens + 1);
    const std::vector<Span> spans(kv_heads, {0, 0, stored, -1});
    const AttentionMetadata metadata(kNoting, {{slab}, table, spans, 1, kWidth, true},
                                     {{slab}, table, spans, 1, kWidth, false}, {{0, 0, tokens}}, 1, kv_heads, 0, {});
    const auto tensor = [&](int heads) { return Tensor{page.data(), Kind::float32, {1, heads, tokens, kWidth}, {}}; };
    const Activations output(tokens, kQueryHeads * kWidth);
    check_busy(std::to_string(tokens) + " tokens after " + std::to_string(stored) + " in " + std::to_string(kv_heads) +
                   " heads",
               least_share, [&] {
                   metadata.run({.queries = tensor(kQueryHeads),
                                 .keys = tensor(kv_heads),
                                 .values = tensor(kv_heads),
                                 .scale = 1,
                                 .output = output[0],
                                 .threads = kThreads});
               });
}

// With real threads, many of which are late for a round.
void check_team() {
    std::vector<int> calls(100), expected(100);
    Team::run(kThreads, [&] {
        for (int round = 0; round < 1000; ++round) {
            const int count = round * 7 % 101;
            run_tasks(count, kThreads, [&](size_t task) {
                ++calls.at(task);
                if (task == 0 && round % 50 == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
            });
            for (int task = 0; task < count; ++task) ++expected[task];
            if (calls != expected) return;
        }
    });
    record(calls == expected, "a team runs each task once, before its round ends");
}

} // namespace

void check_balance() {
    check_team();
    for (const auto format : {std::optional<WeightFormat>(), std::optional(WeightFormat::q4_k)}) {
        for (const int rows : {1, 8, 32, 512}) {
            // SmolLM2-135M's 576 outputs are 36 tiles, so some threads get three and most get two.
            check_projections(576, 192, rows, format, 0.7), check_mlps(576, 1536, {rows}, format, 0.7);
            check_projections(2048, 512, rows, format, 0.9), check_mlps(2048, 11008, {rows}, format, 0.85);
            check_projections(4096, 1024, rows, format, 0.9), check_mlps(4096, 14336, {rows}, format, 0.85);
        }
        check_mlps(4096, 14336, {1, 1}, format, 0.9), check_mlps(4096, 14336, {90, 3, 200, 17}, format, 0.9);
        std::vector<int> uneven;
        for (int expert = 1; expert <= 128; ++expert) uneven.push_back(1 + 400 / (129 - expert));
        check_mlps(2048, 768, std::vector(8, 1), format, 0.9), check_mlps(2048, 768, uneven, format, 0.9);
    }
    for (const int kv_heads : {4, 8, 32}) {
        check_attention(kv_heads, 600, 1, 0.6);
        for (const int stored : {2048, 7680, 32768}) check_attention(kv_heads, stored, 1, 0.8);
        check_attention(kv_heads, 0, 512, 0.85), check_attention(kv_heads, 4096, 512, 0.9);
        check_attention(kv_heads, 4096, 16, 0.8);
    }
}
