// Checks coded pages and latent attention on every kernel, against scalar arithmetic in float64.
#include "support.hpp"

namespace {

using Tile = Rows; // [channels][tokens]

// A page of random words, a book, and a program that uses every step.
struct Page {
    int width = one_of({16, 64, 80}), tokens = one_of({16, 64, 80, 128}), pairs = one_of({3, 8, width / 2});
    Memory bytes;
    std::vector<float> book, turns;
    std::vector<Instruction> steps;
    Tile tile = Tile(1024, std::vector<double>(tokens));

    int32_t halves(int count, std::vector<double>& numbers) {
        const size_t first = bytes.size();
        bytes.resize(first + (2 * count + 3) / 4 * 4);
        for (int i = 0; i < count; ++i) numbers.push_back(put_number(&bytes[first + 2 * i], Kind::float16, -1));
        return int32_t(first * 2);
    }
    int32_t words(const std::vector<uint16_t>& numbers) {
        const size_t first = bytes.size();
        bytes.resize(first + (2 * numbers.size() + 3) / 4 * 4);
        if (!numbers.empty()) std::memcpy(&bytes[first], numbers.data(), 2 * numbers.size());
        return int32_t(first * 2);
    }
    int32_t floats(const std::vector<float>& numbers) {
        book.insert(book.end(), numbers.begin(), numbers.end());
        return int32_t(book.size() - numbers.size()) << 2 | 2;
    }
    static std::vector<float> drawn(int count) {
        std::vector<float> numbers(count);
        for (float& number : numbers) number = between(-100, 100) / 256.0f;
        return numbers;
    }
    template <class Body> void each(int rows, Body&& body) {
        for (int r = 0; r < rows; ++r)
            for (int t = 0; t < tokens; ++t) body(tile[r][t], r, t);
    }

    void codes(int rows) {
        const int bits = between(0, 8), first = between(0, 70);
        std::vector<uint16_t> raw((first + rows * bits + 31) / 32 * 2 * tokens);
        for (uint16_t& word : raw) word = uint16_t(generator());
        std::vector<float> levels = drawn(16), zeros = drawn(rows);
        for (int i = 1 << bits; i < 16; ++i) levels[i] = levels[i % (1 << bits)];
        std::vector<double> scales;
        const bool has_table = bits <= 4 && between(0, 1);
        steps.push_back({.op = Op::codes,
                         .rows = rows,
                         .tokens = tokens,
                         .first = first,
                         .count = bits,
                         .source = words(raw),
                         .table = has_table ? floats(levels) : -1,
                         .scale = halves(rows, scales),
                         .zero = floats(zeros)});
        const std::vector<float> units(rows, has_table ? 1.0f : 1.0f / (1 << bits));
        // Without it, the next step is fused with the codes.
        if (!has_table) steps.push_back({.op = Op::scale_rows, .rows = rows, .tokens = tokens, .scale = floats(units)});
        each(rows, [&](double& number, int r, int t) {
            int code = 0;
            for (int i = 0, bit = first + r * bits; i < bits; ++i, ++bit)
                code |= (raw[(bit / 32 * tokens + t) * 2 + bit / 16 % 2] >> bit % 16 & 1) << i;
            number = ((has_table ? levels[code] : code) * scales[r] + zeros[r]) * units[r];
        });
    }

    void corrections() {
        std::vector<double> scales, zeros, outliers, exact, left, right;
        const std::vector<float> means = drawn(width);
        steps.push_back({.op = Op::scale_tokens,
                         .rows = width,
                         .tokens = tokens,
                         .table = floats(means),
                         .scale = halves(tokens, scales),
                         .zero = halves(tokens, zeros)});
        each(width, [&](double& number, int r, int t) { number = number * scales[t] + zeros[t] + means[r]; });
        // The bounds and the last place point outside, as in a damaged page.
        const std::vector<uint16_t> places{0, uint16_t(between(0, width * tokens - 1)), 65535};
        steps.push_back({.op = Op::outliers,
                         .rows = width,
                         .tokens = tokens,
                         .count = 3,
                         .source = words(places),
                         .table = words({1, 900}),
                         .scale = halves(3, outliers)});
        tile[places[1] / tokens][places[1] % tokens] = outliers[1];
        steps.push_back({.op = Op::exact_tokens,
                         .rows = width,
                         .tokens = tokens,
                         .count = 2,
                         .source = halves(2 * width, exact),
                         .table = words({5, 999})});
        for (int r = 0; r < width; ++r) tile[r][5] = exact[r];
        steps.push_back({.op = Op::add_product,
                         .rows = width,
                         .tokens = tokens,
                         .count = 2,
                         .source = halves(2 * tokens, right),
                         .table = halves(2 * width, left)});
        each(width, [&](double& number, int r, int t) {
            number += left[2 * r] * right[t] + left[2 * r + 1] * right[tokens + t];
        });
    }

    void rotation() {
        const int interleaved = between(0, 1);
        std::vector<float> table;
        for (int i = 0; i < 2 * pairs * tokens; ++i)
            table.push_back(std::cos(i / tokens / 2 * 0.1 * (i % tokens) - i / tokens % 2 * M_PI_2));
        for (int i = 0; i < 2 * pairs; ++i) turns.push_back(std::cos(i % pairs - i / pairs * M_PI_2));
        steps.push_back({.op = Op::rotate,
                         .rows = width,
                         .tokens = tokens,
                         .first = interleaved,
                         .count = pairs,
                         .table = floats(table)});
        each(pairs, [&](double&, int p, int t) {
            double &x = tile[interleaved ? 2 * p : p][t], &y = tile[interleaved ? 2 * p + 1 : p + pairs][t];
            const double angle = p * 0.1 * t + p, turned = x * std::cos(angle) - y * std::sin(angle);
            y = y * std::cos(angle) + x * std::sin(angle), x = turned;
        });
    }

    void build(bool rotates) {
        if (between(0, 2)) codes(width);
        else {
            std::vector<double> latent;
            const std::vector<float> up = drawn(width * 5);
            steps.push_back({.op = Op::halves, .rows = 5, .tokens = tokens, .source = halves(5 * tokens, latent)});
            steps.push_back({.op = Op::project, .rows = width, .tokens = tokens, .count = 5, .table = floats(up)});
            each(width, [&](double& number, int r, int t) {
                for (int i = 0; i < 5; ++i) number += up[r * 5 + i] * latent[i * tokens + t];
            });
        }
        corrections();
        if (rotates) rotation();
        bytes.shrink_to_fit(), book.shrink_to_fit();
    }

    PageSpans tables(int first, int count, Rows& numbers) const {
        for (int t = first; t < first + count; ++t) {
            numbers.emplace_back();
            for (int c = 0; c < width; ++c) numbers.back().push_back(tile[c][t]);
        }
        const Coding coding{.programs = {{steps.data(), steps.data() + steps.size(), book.data(), 0}},
                            .row_width = width,
                            .book_floats = int64_t(book.size()),
                            .turns = turns.empty() ? nullptr : turns.data(),
                            .turn_pages = 1,
                            .pairs = pairs};
        return {{{bytes.data(), 1, int64_t(bytes.size()), {Kind::coded, 0, tokens, width, 0}}},
                {0},
                {{0, first, count, -1}},
                1,
                width,
                true,
                coding};
    }
};

void check(const std::string& what, const PageSpans& keys, const PageSpans& values, Rows k, Rows v, bool is_latent) {
    const int group = one_of({1, 3, 16}), width = values.width();
    const Input queries(Kind::float32, 1, group, 1, keys.width() + is_latent * width);
    const Input new_key(Kind::float32, 1, 1, 1, keys.width()), new_value(Kind::float32, 1, 1, 1, width);
    k.push_back(new_key.at(0, 0, 0)), v.push_back(new_value.at(0, 0, 0));
    for (size_t t = 0; is_latent && t < k.size(); ++t) k[t].insert(k[t].end(), v[t].begin(), v[t].end());
    for (const std::string& kernel : float_kernel_names()) {
        std::vector<float> output(group * width);
        AttentionMetadata(find_kernel(kernel), keys, values, {{0, 0, 1}}, 1, 1, 0, {}, {}, is_latent)
            .run({.layer = 0,
                  .queries = queries.tensor,
                  .keys = new_key.tensor,
                  .values = new_value.tensor,
                  .scale = 0.1f,
                  .softcap = 0,
                  .output = output.data(),
                  .threads = 2});
        bool close = true;
        for (int q = 0; q < group; ++q) {
            const std::vector<double> query = queries.at(0, q, 0);
            std::vector<double> answer(width + 1);
            for (size_t t = 0; t < k.size(); ++t) {
                const double weight = std::exp(0.1 * std::inner_product(query.begin(), query.end(), k[t].begin(), 0.0));
                for (int c = 0; c <= width; ++c) answer[c] += weight * (c < width ? v[t][c] : 1);
            }
            for (int c = 0; c < width; ++c) close &= std::abs(output[q * width + c] - answer[c] / answer[width]) < 5e-4;
        }
        record(close, what + " on " + kernel);
    }
}

} // namespace

void check_coded_and_latent(int seed) {
    generator.seed(seed);
    Page keys, values;
    keys.build(seed % 2), values.build(false);
    const int most = std::min(keys.tokens, values.tokens), count = seed % 3 ? most : between(1, most);
    Rows k, v;
    const PageSpans key_tables = keys.tables(keys.tokens - count, count, k), value_tables = values.tables(0, count, v);
    check("coded pages with seed " + std::to_string(seed), key_tables, value_tables, k, v, false);

    Side rotary{one_of({16, 64}), true}, latents{one_of({32, 512}), false};
    const int length = between(0, 700);
    rotary.add_head(length), latents.add_head(length);
    check("latents with seed " + std::to_string(seed), rotary.tables(), latents.tables(), rotary.heads[0],
          latents.heads[0], true);

    keys.steps[between(0, keys.steps.size() - 1)] = {
        .op = Op::halves, .rows = keys.width, .tokens = keys.tokens, .source = int32_t(keys.bytes.size() * 2)};
    try {
        keys.tables(0, 1, k);
        record(false, "accepted a step that reads past its page");
    } catch (const std::invalid_argument&) {
        record(true, "");
    }
}
