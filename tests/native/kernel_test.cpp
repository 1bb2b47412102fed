// Checks every kernel that this CPU can run against float64 attention, without Python.
//
// It writes pages by the layout in docs/architecture.md, each in an allocation of its own so that AddressSanitizer
// sees any read past one, and fills unused slots with ones, which are NaN in every floating-point format.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <random>

#include "attention.hpp"
#include "dispatch.hpp"
#include "tally.hpp"

using namespace kvfold;

namespace {

using Bytes = std::vector<uint8_t>;
using Rows = std::vector<std::vector<double>>;

std::mt19937 generator;

int between(int low, int high) { return low + int(generator() % (high - low + 1)); }
template <class T> T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
}
int bits_of(Kind kind) { return kind == Kind::float32 ? 32 : 16; }
Kind plain_kind() { return Kind{between(0, 2)}; }

// Stores a random number of about 2^exponent that every type holds exactly, and returns it.
double put_number(uint8_t* to, Kind kind, int exponent, bool may_be_negative = true) {
    const int sign = may_be_negative ? between(0, 1) : 0, power = exponent - between(0, 2), fraction = between(0, 127);
    const float number = std::ldexp((sign ? -1 : 1) * (1 + fraction / 128.0f), power);
    const uint16_t half = kind == Kind::float16 ? sign << 15 | (power + 15) << 10 | fraction << 3
                                                : sign << 15 | (power + 127) << 7 | fraction;
    if (kind == Kind::float32) std::memcpy(to, &number, 4);
    else std::memcpy(to, &half, 2);
    return number;
}

// One side of all heads, with the numbers that its pages stand for.
struct Side {
    int width;
    bool are_keys;
    std::deque<Bytes> memory = {};
    std::vector<Slab> slabs = {};
    std::vector<int32_t> table = {};
    std::vector<Span> spans = {};
    std::vector<Rows> heads = {};

    static constexpr int kSpans = 3;

    // Fills tokens [first, last) of a new page, and returns its id.
    int32_t add_page(const Format& format, int first, int last, Rows& tokens) {
        const bool by_channel = format.kind == Kind::columns, packed = by_channel || format.kind == Kind::rows;
        const int rows = by_channel ? width : format.tokens, columns = by_channel ? format.tokens : width;
        const int scales = packed ? rows * columns / format.group : 0, bits = format.bits;
        Bytes& page = memory.emplace_back(rows * columns * bits / 8 + 4 * scales, 0xff);
        Rows numbers(rows, std::vector<double>(columns));
        for (int r = by_channel ? 0 : first; r < (by_channel ? rows : last); ++r) {
            double scale = 0, zero = 0;
            for (int c = 0; c < columns; ++c) {
                if (!packed) {
                    numbers[r][c] = put_number(&page[(r * columns + c) * bits / 8], format.kind, 0);
                    continue;
                }
                if (c % format.group == 0) {
                    const int index = c / format.group * rows + r;
                    scale = put_number(&page[2 * index], Kind::float16, 1 - bits, false);
                    zero = put_number(&page[2 * (scales + index)], Kind::float16, -1);
                }
                const int code = between(0, (1 << bits) - 1), shift = c % 16 / bits * bits;
                const int word = (r / 2 * columns + c / 16 * 16) * bits / 16 + c % 16 % bits;
                page[4 * scales + 4 * word + r % 2 * 2 + shift / 8] ^= ((1 << bits) - 1 - code) << shift % 8;
                numbers[r][c] = code * scale + zero;
            }
        }
        for (int t = first; t < last; ++t) {
            tokens.emplace_back();
            for (int c = 0; c < width; ++c) tokens.back().push_back(by_channel ? numbers[c][t] : numbers[t][c]);
        }
        slabs.push_back({page.data(), 1, int64_t(page.size()), format});
        return int32_t(slabs.size() - 1) << kSlotBits;
    }

    Format random_format(int tokens, bool framed) const {
        const int bits = one_of({2, 4, 4, 8}), choice = framed ? 1 : tokens % 16 ? 0 : between(0, are_keys ? 3 : 1);
        const Kind kind = plain_kind();
        if (choice == 0) return {kind, bits_of(kind), tokens, width, 0};
        if (choice > 1) return {Kind::columns, bits, tokens, width, tokens};
        const int group = one_of({16, 32, 64, width});
        return {Kind::rows, bits, tokens, width, width % group ? width : group};
    }

    void add_head(int length) {
        Rows& head = heads.emplace_back();
        for (int i = 0; i < kSpans; ++i) {
            const int count = i == kSpans - 1 ? length : between(0, length), tokens = one_of({16, 32, 64, 64, 99, 128});
            length -= count;
            Rows frame;
            const bool framed = are_keys && tokens % 16 == 0 && between(0, 3) == 0;
            const int32_t frame_page = framed ? add_page({Kind::float32, 32, 2, width, 0}, 0, 2, frame) : -1;
            const Span span{int32_t(table.size()), between(0, 1) * between(0, tokens - 1), count, frame_page};
            for (int done = -span.first; count > 0 && done < count; done += tokens)
                table.push_back(
                    add_page(random_format(tokens, framed), std::max(-done, 0), std::min(tokens, count - done), head));
            for (size_t t = head.size() - count; framed && t < head.size(); ++t)
                for (int c = 0; c < width; ++c) head[t][c] = head[t][c] * frame[1][c] + frame[0][c];
            spans.push_back(span);
        }
    }

    Tables tables() const { return {slabs, table, spans, kSpans, width, are_keys}; }
};

// Laid out as models do it, with tokens outside heads.
struct Input {
    Bytes memory;
    std::vector<double> numbers;
    Tensor tensor;

    Input(Kind kind, int rows, int heads, int tokens, int width) : numbers(size_t(rows) * heads * tokens * width) {
        const int64_t size = bits_of(kind) / 8, head = width * size;
        memory.resize(numbers.size() * size);
        for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = put_number(&memory[i * size], kind, 0);
        tensor = {memory.data(), kind, {rows, heads, tokens, width}, {tokens * heads * head, head, heads * head}};
    }

    std::vector<double> at(int row, int head, int token) const {
        const double* first = &numbers[((row * tensor.shape[2] + token) * tensor.shape[1] + head) * tensor.shape[3]];
        return {first, first + tensor.shape[3]};
    }
};

struct Case {
    int rows = between(1, 2), kv_heads = between(1, 2), group = one_of({1, 2, 3, 4, 7, 16});
    int tokens = one_of({1, 1, 1, 3, 20, 70}), window = one_of({0, 0, 1, 40, 300});
    Side keys{one_of({16, 32, 64, 64, 80, 96, 128, 256, 576}), true}, values{one_of({32, 64, 80, 128, 512}), false};
    float scale = 1 / std::sqrt(float(keys.width)), softcap = one_of({0.0f, 0.0f, 2.0f, 50.0f});
    Kind kind = plain_kind();
    Input queries{kind, rows, kv_heads* group, tokens, keys.width};
    Input new_keys{kind, rows, kv_heads, tokens, keys.width}, new_values{kind, rows, kv_heads, tokens, values.width};
    std::vector<float> sinks, output, log_sum_exp;
    std::vector<Sequence> sequences;

    Case() {
        for (int head = 0, any = between(0, 1); any && head < kv_heads * group; ++head) sinks.push_back(between(-2, 6));
        for (int row = 0; row < rows; ++row) {
            const int start = between(0, tokens - 1);
            sequences.push_back({row, start, between(1, tokens - start)});
            for (int head = 0; head < kv_heads; ++head) {
                const int length = between(0, 5) ? between(0, tokens * group > 60 ? 200 : 1100) : 0;
                keys.add_head(length);
                values.add_head(length);
            }
        }
        log_sum_exp.resize(rows * tokens * kv_heads * group);
        output.resize(log_sum_exp.size() * values.width);
    }

    void run(const std::string& kernel, int threads) {
        std::fill(output.begin(), output.end(), NAN);
        Plan(find_kernel(kernel), keys.tables(), values.tables(), sequences, 1, kv_heads, window, {})
            .run({0, queries.tensor, new_keys.tensor, new_values.tensor, scale, softcap,
                  sinks.empty() ? nullptr : sinks.data(), output.data(), log_sum_exp.data(), threads});
    }

    // For each query, its place in the output, and the output followed by the log-sum-exp.
    std::vector<std::pair<size_t, std::vector<double>>> expected() const {
        std::vector<std::pair<size_t, std::vector<double>>> answers;
        for (const Sequence& s : sequences) {
            for (int head = 0; head < kv_heads * group; ++head) {
                Rows k = keys.heads[s.row * kv_heads + head / group], v = values.heads[s.row * kv_heads + head / group];
                for (int token = s.start; token < s.start + s.count; ++token) {
                    k.push_back(new_keys.at(s.row, head / group, token));
                    v.push_back(new_values.at(s.row, head / group, token));
                    const std::vector<double> query = queries.at(s.row, head, token);
                    std::vector<double> answer(values.width);
                    double total = sinks.empty() ? 0 : std::exp(sinks[head]);
                    for (size_t t = window ? std::max(0, int(k.size()) - window) : 0; t < k.size(); ++t) {
                        const double score = scale * std::inner_product(query.begin(), query.end(), k[t].begin(), 0.0);
                        const double weight = std::exp(softcap ? softcap * std::tanh(score / softcap) : score);
                        total += weight;
                        for (int c = 0; c < values.width; ++c) answer[c] += weight * v[t][c];
                    }
                    for (double& number : answer) number /= total;
                    answer.push_back(std::log(total));
                    answers.emplace_back((s.row * tokens + token) * kv_heads * group + head, answer);
                }
            }
        }
        return answers;
    }
};

int passed = 0, failed = 0;

void record(bool ok, const std::string& what) {
    ++(ok ? passed : failed);
    if (!ok) std::printf("FAILED: %s\n", what.c_str());
}

void check_against_float64(int seed) {
    generator.seed(seed);
    Case test;
    const auto answers = test.expected();
    for (const std::string& kernel : kernel_names()) {
        test.run(kernel, 1 + seed % 3);
        bool close = true;
        for (const auto& [place, answer] : answers) {
            close &= std::abs(test.log_sum_exp[place] - answer.back()) < 5e-4;
            for (int c = 0; c < test.values.width; ++c)
                close &= std::abs(test.output[place * test.values.width + c] - answer[c]) < 5e-4;
        }
        record(close, kernel + " with seed " + std::to_string(seed));
    }
}

void check_tally(int seed) {
    generator.seed(seed);
    const int heads = between(1, 2), tokens = one_of({1, 5, 70}), group = one_of({1, 3}), columns = 700;
    const Tally kind{seed % 3};
    const float softcap = one_of({0.0f, 20.0f});
    Side keys{one_of({16, 64, 80}), true};
    const Input queries(Kind::float32, heads, group, tokens, keys.width);
    const std::vector<float> log_sum_exp(heads * tokens * group, 5.0f);
    std::vector<int32_t> visible;
    std::vector<double> least(heads * columns), most = least; // a score that rounding could tip gives both
    for (int head = 0; head < heads; ++head) {
        keys.add_head(between(0, columns));
        for (int token = 0; token < tokens; ++token) {
            const int begin = between(-5, 300), end = between(0, 2 * columns);
            visible.insert(visible.end(), {begin, end});
            for (int member = 0; member < group; ++member) {
                const std::vector<double> query = queries.at(head, member, token);
                for (int t = std::max(begin, 0); t < std::min(end, int(keys.heads[head].size())); ++t) {
                    const double score =
                        std::inner_product(query.begin(), query.end(), keys.heads[head][t].begin(), 0.0);
                    const auto fold = [&](double& tally, double error) {
                        const double gap = (softcap ? softcap * std::tanh(score / softcap) : score) - 5 + error;
                        const double weight = kind == Tally::votes ? gap > 0 : std::exp(std::min(gap, 0.0));
                        tally = kind == Tally::max ? std::max(tally, weight) : tally + weight;
                    };
                    fold(least[head * columns + t], -2e-3);
                    fold(most[head * columns + t], 2e-3);
                }
            }
        }
    }
    for (const std::string& kernel : kernel_names()) {
        std::vector<float> output(heads * columns);
        tally(find_kernel(kernel), keys.tables(),
              {size_t(heads), tokens, group, reinterpret_cast<const float*>(queries.memory.data()), log_sum_exp.data(),
               visible.data(), softcap, kind, output.data(), columns, 2});
        bool close = true;
        for (size_t i = 0; i < output.size(); ++i) close &= output[i] > least[i] - 1e-4 && output[i] < most[i] + 1e-4;
        record(close, "tally on " + kernel + " with seed " + std::to_string(seed));
    }
}

void check_refusal(const std::string& what, const std::function<void(Case&, Span&)>& damage) {
    for (int seed = 0;; ++seed) {
        generator.seed(seed);
        Case test;
        if (test.keys.spans[0].count == 0) continue;
        damage(test, test.keys.spans[0]);
        try {
            test.run(kernel_names()[0], 2);
            return record(false, "accepted " + what);
        } catch (const std::invalid_argument&) {
            return record(true, what);
        }
    }
}

} // namespace

int main() {
    for (int seed = 0; seed < 120; ++seed) check_against_float64(seed);
    for (int seed = 0; seed < 30; ++seed) check_tally(seed);
    check_refusal("a negative page", [](Case& c, Span&) { c.keys.table[0] = -1; });
    check_refusal("a slot past its slab", [](Case& c, Span&) { c.keys.table[0] += 1; });
    check_refusal("a slab past the pool", [](Case& c, Span&) { c.keys.table[0] = 2000 << kSlotBits; });
    check_refusal("a freed slab", [](Case& c, Span&) { c.keys.slabs[c.keys.table[0] >> kSlotBits].pages = 0; });
    check_refusal("pages of the wrong size", [](Case& c, Span&) { c.keys.slabs[0].page_bytes -= 64; });
    check_refusal("a span before the table", [](Case&, Span& span) { span.entry = -1; });
    check_refusal("a span past the table", [](Case&, Span& span) { span.count = 1 << 20; });
    check_refusal("a span whose end overflows", [](Case&, Span& span) { span.count = INT32_MAX; });
    check_refusal("a start outside the page", [](Case&, Span& span) { span.first = 1000; });
    check_refusal("a frame that is none", [](Case& c, Span& span) { span.frame = c.keys.table[0]; });
    check_refusal("fewer keys than values", [](Case&, Span& span) { span.count -= 1; });
    check_refusal("a row outside the batch", [](Case& c, Span&) { c.sequences[0].row = c.rows; });
    check_refusal("tokens outside the batch", [](Case& c, Span&) { c.sequences[0].count = c.tokens + 1; });
    check_refusal("queries of another width", [](Case& c, Span&) { c.queries.tensor.shape[3] += 16; });
    for (const std::string& kernel : kernel_names()) std::printf("tested %s\n", kernel.c_str());
    std::printf("native: %d passed, %d failed\n", passed, failed);
    return failed > 0;
}
