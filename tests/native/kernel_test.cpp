// Checks every kernel that this CPU can run against float64 attention, without Python.
#include "attention/reading.hpp"
#include "attention/scores.hpp"
#include "support.hpp"

namespace {

struct Case {
    int rows = between(1, 2), kv_heads = between(1, 2), group = one_of({1, 2, 3, 4, 7, 16});
    int tokens = one_of({1, 1, 1, 3, 20, 70}), window = one_of({0, 0, 1, 40, 300});
    Side keys{one_of({16, 32, 64, 64, 80, 96, 128, 256, 576}), true}, values{one_of({32, 64, 80, 128, 512}), false};
    float scale = 1 / std::sqrt(float(keys.width)), softcap = one_of({0.0f, 0.0f, 2.0f, 50.0f});
    Kind kind = plain_kind();
    Input queries{kind, rows, kv_heads * group, tokens, keys.width};
    Input new_keys{kind, rows, kv_heads, tokens, keys.width}, new_values{kind, rows, kv_heads, tokens, values.width};
    std::vector<float> sinks, output, log_sum_exp;
    std::vector<Sequence> sequences;
    std::optional<Sparsity> sparsity;
    std::vector<int32_t> first, opening, columns;
    std::vector<uint8_t> blocks;
    std::vector<float> column_keys, column_values;
    Side biases{1, false};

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

    void add_biases() {
        constexpr int kTokens = Biases::kPageTokens;
        for (const Rows& head : keys.heads) {
            const int count = between(0, head.size());
            biases.spans.push_back({int32_t(biases.table.size()), 0, count, -1});
            Rows& numbers = biases.heads.emplace_back();
            for (int done = 0; done < count; done += kTokens)
                biases.table.push_back(
                    biases.add_page({Kind::float16, 16, kTokens, 1, 0}, 0, std::min(kTokens, count - done), numbers));
        }
    }

    double bias(size_t head, size_t key) const {
        return head < biases.heads.size() && key < biases.heads[head].size() ? biases.heads[head][key][0] : 0;
    }

    void make_sparse() {
        const int heads = rows * kv_heads * group, tiles = 3, count = 80, listed = between(0, 90);
        window = 0;
        for (int head = 0; head < rows * kv_heads; ++head) {
            opening.push_back(between(0, 2) * between(0, 100));
            for (int token = 0; token < tokens; ++token)
                first.push_back(between(-5, keys.heads[head].size() + token + 5));
        }
        Sparsity& pattern = sparsity.emplace(Sparsity{first.data(), opening.data(), tokens, one_of({1, 1, 3})});
        if (between(0, 1)) return;
        for (int i = 0; i < heads * tiles * count; ++i) blocks.push_back(between(0, 3) == 0);
        for (int head = 0; head < heads; ++head) {
            const int row = head / (kv_heads * group), kv_head = head / group;
            for (int i = 0, index = -1; i < listed; ++i) {
                columns.push_back(index += between(1, 9));
                for (const bool are_keys : {true, false}) {
                    const Rows& stored = (are_keys ? keys : values).heads[kv_head];
                    const int token = std::min(sequences[row].start + index - int(stored.size()), tokens - 1);
                    const auto numbers = index < int(stored.size())
                                             ? stored[index]
                                             : (are_keys ? new_keys : new_values).at(row, kv_head % kv_heads, token);
                    std::vector<float>& to = are_keys ? column_keys : column_values;
                    to.insert(to.end(), numbers.begin(), numbers.end());
                }
            }
        }
        pattern.blocks = blocks.data(), pattern.tiles = tiles, pattern.block_count = count;
        pattern.columns = columns.data(), pattern.column_count = listed;
        pattern.column_keys = column_keys.data(), pattern.column_values = column_values.data();
    }

    // For a query head, counted over all rows, at its sequence's new `token`.
    bool sees(int head, int token, int key) const {
        if (!sparsity) return true;
        const int stored = keys.heads[head / group].size(), diagonal = stored + token;
        if (key >= std::min(first[head / group * tokens + token], diagonal))
            return (diagonal - key) % sparsity->dilation == 0;
        if (key < opening[head / group] || blocks.empty()) return key < opening[head / group];
        const auto listed = columns.begin() + head * sparsity->column_count;
        const int row = head * sparsity->tiles + diagonal / kSparseTile - stored / kSparseTile;
        return blocks[row * sparsity->block_count + key / kSparseBlock] ||
               std::count(listed, listed + sparsity->column_count, key);
    }

    void run(const std::string& kernel, int threads) {
        std::fill(output.begin(), output.end(), NAN);
        AttentionMetadata(find_kernel(kernel), keys.tables(), values.tables(), sequences, 1, kv_heads, window, {}, {},
                          false, {}, Biases(biases.slabs, biases.table, biases.spans))
            .run({.layer = 0,
                  .queries = queries.tensor,
                  .keys = new_keys.tensor,
                  .values = new_values.tensor,
                  .scale = scale,
                  .softcap = softcap,
                  .sink_logits = sinks.empty() ? nullptr : sinks.data(),
                  .output = output.data(),
                  .log_sum_exp = log_sum_exp.data(),
                  .threads = threads,
                  .sparsity = sparsity ? &*sparsity : nullptr});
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
                        if (!sees(s.row * kv_heads * group + head, token - s.start, t)) continue;
                        const double score = scale * std::inner_product(query.begin(), query.end(), k[t].begin(), 0.0);
                        const double capped = softcap ? softcap * std::tanh(score / softcap) : score;
                        const double weight = std::exp(capped + bias(s.row * kv_heads + head / group, t));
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

void check_against_float64(int seed) {
    generator.seed(seed);
    Case test;
    if (seed % 4 == 3) test.make_sparse();
    if (seed % 4 == 1) test.add_biases();
    const auto answers = test.expected();
    for (const std::string& kernel : float_kernel_names()) {
        test.run(kernel, seed % 8 ? 1 + seed % 3 : 16);
        bool close = true;
        for (const auto& [place, answer] : answers) {
            close &= std::abs(test.log_sum_exp[place] - answer.back()) < 5e-4;
            for (int c = 0; c < test.values.width; ++c)
                close &= std::abs(test.output[place * test.values.width + c] - answer[c]) < 5e-4;
        }
        record(close, kernel + " with seed " + std::to_string(seed));
    }
}

void check_attention_scores(int seed) {
    generator.seed(seed);
    const int heads = between(1, 2), tokens = one_of({1, 5, 70}), group = one_of({1, 3}), columns = 700;
    const Reduction kind{seed % 3};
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
                    const auto fold = [&](double& reduced, double error) {
                        const double gap = (softcap ? softcap * std::tanh(score / softcap) : score) - 5 + error;
                        const double weight = kind == Reduction::votes ? gap > 0 : std::exp(std::min(gap, 0.0));
                        reduced = kind == Reduction::max ? std::max(reduced, weight) : reduced + weight;
                    };
                    fold(least[head * columns + t], -2e-3);
                    fold(most[head * columns + t], 2e-3);
                }
            }
        }
    }
    for (const std::string& kernel : float_kernel_names()) {
        std::vector<float> output(heads * columns);
        attention_scores(find_kernel(kernel), keys.tables(),
                         {.heads = size_t(heads),
                          .tokens = tokens,
                          .group = group,
                          .queries = reinterpret_cast<const float*>(queries.memory.data()),
                          .log_sum_exp = log_sum_exp.data(),
                          .visible = visible.data(),
                          .softcap = softcap,
                          .kind = kind,
                          .output = output.data(),
                          .columns = columns,
                          .threads = 2});
        bool close = true;
        for (size_t i = 0; i < output.size(); ++i) close &= output[i] > least[i] - 1e-4 && output[i] < most[i] + 1e-4;
        record(close, "attention scores on " + kernel + " with seed " + std::to_string(seed));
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

void check_reading(int seed) {
    generator.seed(seed);
    Side keys{one_of({16, 64, 80, 576}), true};
    const int length = between(1, 400), begin = between(0, length - 1), count = between(1, length - begin);
    keys.add_head(length), keys.add_head(length);
    const int width = keys.width, pairs = one_of({0, 4, width / 2}), step = between(1, 2);
    std::vector<float> cos, sin;
    for (int pair = 0; pair < pairs; ++pair) cos.push_back(std::cos(pair + 1)), sin.push_back(std::sin(pair + 1));
    for (const std::string& kernel : float_kernel_names()) {
        std::vector<float> output(2 * count * width, NAN);
        read_tokens(find_kernel(kernel), keys.tables(),
                    {begin, count, output.data(), count * width, {cos.data(), sin.data(), pairs, step == 2}, 2});
        bool ok = true;
        for (int row = 0; row < 2 * count; ++row) {
            std::vector<double> wanted = keys.heads[row / count][begin + row % count];
            for (int pair = 0; pair < pairs; ++pair) {
                double &x = wanted[step * pair], &y = wanted[step == 2 ? 2 * pair + 1 : pair + pairs];
                std::tie(x, y) = std::pair(x * cos[pair] - y * sin[pair], y * cos[pair] + x * sin[pair]);
            }
            for (int c = 0; c < width; ++c) ok &= std::abs(output[row * width + c] - wanted[c]) < 1e-4;
        }
        record(ok, kernel + " reads tokens, seed " + std::to_string(seed));
    }
}

void check_attention() {
    for (int seed = 0; seed < 30; ++seed) check_reading(seed);
    for (int seed = 0; seed < 120; ++seed) check_against_float64(seed);
    for (int seed = 0; seed < 30; ++seed) check_attention_scores(seed);
    for (int seed = 0; seed < 90; ++seed) check_files_and_selection(seed);
    for (int seed = 0; seed < 40; ++seed) check_coded_and_latent(seed);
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
    check_refusal("biases past their table", [](Case& c, Span&) { c.add_biases(), c.biases.spans[0].count = 1 << 20; });
    check_refusal("a row outside the batch", [](Case& c, Span&) { c.sequences[0].row = c.rows; });
    check_refusal("tokens outside the batch", [](Case& c, Span&) { c.sequences[0].count = c.tokens + 1; });
    check_refusal("queries of another width", [](Case& c, Span&) { c.queries.tensor.shape[3] += 16; });
}

void check_weights() {
    for (int seed = 0; seed < 24; ++seed) check_linear(seed);
    for (int seed = 0; seed < 20; ++seed) check_gguf_blocks(seed);
    for (int seed = 0; seed < 20; ++seed) check_quantizer(seed);
    for (int seed = 0; seed < 7; ++seed) check_experts(seed);
    for (int seed = 0; seed < 16; ++seed) check_decoder(seed);
}

} // namespace

// An argument names the only part to run.
int main(int count, char** arguments) {
    const std::pair<std::string, void (*)()> parts[] = {
        {"attention", check_attention}, {"weights", check_weights}, {"balance", check_balance}};
    for (const auto& [name, check] : parts)
        if (count == 1 || name == arguments[1]) check();
    for (const std::string& kernel : kernel_names()) std::printf("tested %s\n", kernel.c_str());
    std::printf("native: %d passed, %d failed\n", passed, failed);
    return failed > 0 || passed == 0;
}
