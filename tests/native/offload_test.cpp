// One head whose pages are partly in a file, read whole or chosen from by their summaries.
#include <unistd.h>

#include <cstring>
#include <functional>
#include <memory>

#include "support.hpp"

namespace {

enum class Reading { whole, by_sketch, by_boxes };

// A row as it lies in a file that is laid out by token.
void append_row(const Slab& slab, int row, Memory& to) {
    const Format& format = slab.format;
    const auto append = [&](int64_t at, int64_t size) { to.insert(to.end(), slab.data + at, slab.data + at + size); };
    const int bytes = format.width * format.bits / 8;
    if (!is_packed(format)) return append(row * bytes, bytes);
    const int headers = 2 * format.width / format.group;
    for (int i = 0; i < headers; ++i) append(2 * (i * format.tokens + row), 2);
    for (int i = 0; i < bytes; i += 2)
        append(2 * headers * format.tokens + row / 2 * 2 * bytes + 2 * i + row % 2 * 2, 2);
}

// A block as it lies in a file, with a checksum after each of its records.
Memory with_checksums(const Memory& block, int records, const std::vector<uint32_t>& key, uint32_t stamp) {
    Memory stored;
    const size_t size = block.size() / records;
    for (int r = 0; r < records; ++r) {
        std::vector<uint32_t> words((size + 7) / 8 * 2);
        std::memcpy(words.data(), &block[r * size], size);
        uint64_t sum = 0;
        for (size_t w = 0; w < words.size(); w += 2) sum += uint64_t{words[w] + key[w]} * (words[w + 1] + key[w + 1]);
        const uint32_t checksum = uint32_t(sum * 0x9E3779B97F4A7C15 >> 32) + stamp + r;
        stored.insert(stored.end(), block.begin() + r * size, block.begin() + (r + 1) * size);
        for (int byte = 0; byte < kChecksumBytes; ++byte) stored.push_back(uint8_t(checksum >> 8 * byte));
    }
    return stored;
}

struct Head {
    Reading reading;
    int page_tokens = one_of({16, 32, 64, 128}), pages = between(700, 1300) / page_tokens,
        slid = between(0, 1) * between(0, 15);
    int group = one_of({1, 3, 4, 7}), tokens = reading == Reading::whole ? one_of({1, 40}) : 1;
    Rule rule{reading == Reading::by_boxes ? Summary::boxes : Summary::sketch, between(1, 2), page_tokens,
              reading == Reading::by_boxes ? one_of({4, 16}) : 1, between(1, 20)};
    Side keys{one_of({16, 64, 80, 128, 192}), true}, values{one_of({32, 80}), false};
    float scale = 1 / std::sqrt(float(keys.width));
    Input queries{plain_kind(), 1, group, tokens, keys.width};
    Input new_keys{Kind::float32, 1, 1, tokens, keys.width}, new_values{Kind::float32, 1, 1, tokens, values.width};
    std::unique_ptr<FILE, int (*)(FILE*)> file{std::tmpfile(), std::fclose};
    Rows entries; // sketched keys, or each box's least and then its most
    std::vector<int32_t> summaries;
    std::vector<uint32_t> key, stamps;
    int block_bytes = 0, stored_bytes = 0;

    explicit Head(Reading reading) : reading(reading) {
        const Format formats[] = {keys.random_format(page_tokens, false), values.random_format(page_tokens, false)};
        const bool by_token = formats[0].kind != Kind::columns && between(0, 3);
        keys.heads.emplace_back(), values.heads.emplace_back();
        for (int page = 0; page < pages; ++page) {
            keys.table.push_back(keys.add_page(formats[0], 0, page_tokens, keys.heads[0]));
            values.table.push_back(values.add_page(formats[1], 0, page_tokens, values.heads[0]));
        }
        for (Side* side : {&keys, &values}) {
            side->spans = {{0, slid, pages * page_tokens - slid, -1}, {}, {}};
            side->heads[0].erase(side->heads[0].begin(), side->heads[0].begin() + slid);
        }
        block_bytes = int(keys.slabs[0].page_bytes + values.slabs[0].page_bytes);
        key.resize(block_bytes / 4 + 1), stamps.resize(pages);
        for (auto* words : {&key, &stamps}) std::generate(words->begin(), words->end(), std::ref(generator));
        for (int page = 0; page < pages; ++page)
            if (page == 1 || between(0, 5)) offload(page, by_token);
        for (int page = 0; reading != Reading::whole && page < pages; ++page) add_summary();
    }

    void offload(int page, bool by_token) {
        Slab* sides[] = {&keys.slabs[page], &values.slabs[page]};
        Memory block;
        for (int row = 0; by_token && row < page_tokens; ++row)
            for (const Slab* slab : sides) append_row(*slab, row, block);
        for (Slab* slab : sides) {
            if (!by_token) block.insert(block.end(), slab->data, slab->data + slab->page_bytes);
            *slab = {.pages = pages,
                     .page_bytes = slab->page_bytes,
                     .format = slab->format,
                     .segment = {.place = Place::file,
                                 .file = fileno(file.get()),
                                 .block_bytes = block_bytes,
                                 .by_token = by_token,
                                 .key = key.data(),
                                 .stamps = stamps.data()}};
        }
        keys.table[page] += page, values.table[page] += page;
        block = with_checksums(block, by_token ? page_tokens : 1, key, stamps[page]);
        stored_bytes = int(block.size());
        if (pwrite(fileno(file.get()), block.data(), block.size(), page * block.size()) != stored_bytes) std::abort();
    }

    // Random, and so unrelated to the keys: choosing and attending are each checked on their own.
    void add_summary() {
        const int width = reading == Reading::by_boxes ? keys.width : (keys.width + 31) / 32 * 32, bits = rule.bits;
        const int boxes = page_tokens / rule.entry_tokens;
        Memory& bytes = keys.memory.emplace_back(
            reading == Reading::by_boxes ? 4 * width * boxes : 4 * width + page_tokens * width * bits / 8);
        for (int box = 0; reading == Reading::by_boxes && box < boxes; ++box) {
            entries.emplace_back();
            for (int c = 0; c < 2 * width; ++c)
                entries.back().push_back(
                    put_number(&bytes[2 * (2 * box * width + c)], Kind::float16, c < width ? -3 : 0, c < width));
        }
        if (reading == Reading::by_sketch) {
            entries.resize(entries.size() + page_tokens);
            for (int c = 0; c < width; ++c) {
                const double step = put_number(&bytes[2 * c], Kind::float16, 0, false),
                             base = put_number(&bytes[2 * (width + c)], Kind::float16, -1);
                for (int t = 0; t < page_tokens; ++t) {
                    const int code = between(0, (1 << bits) - 1), word = c * bits / 32 * page_tokens + t;
                    bytes[4 * (width + word) + c % 4] |= code << c % (32 / bits) / 4 * bits;
                    entries.end()[t - page_tokens].push_back(base + code * step);
                }
            }
        }
        summaries.push_back(int32_t(keys.slabs.size()) << kSlotBits);
        keys.slabs.push_back({bytes.data(), 1, int64_t(bytes.size()), {Kind::words, 32, 1, int(bytes.size() / 4), 0}});
    }

    std::vector<float> run(const std::string& kernel, int threads, Kept kept = {}) const {
        Memory buffer(between(1, 3) * (2 * stored_bytes + 256));
        Memory scratch(entries.size() * group * (reading == Reading::by_boxes ? 4 : 2));
        FetchOptions fetch_options{{buffer.data(), buffer.size()}, {}, false};
        if (reading != Reading::whole)
            fetch_options.index = Index(rule, keys.width, keys.slabs, summaries, {{-slid, pages, slid}}, kept,
                                        {scratch.data(), scratch.size()});
        std::vector<float> output(tokens * group * values.width);
        AttentionMetadata(find_kernel(kernel), keys.tables(), values.tables(), {{0, 0, tokens}}, 1, 1, 0, {},
                          fetch_options)
            .run({.layer = 0,
                  .queries = queries.tensor,
                  .keys = new_keys.tensor,
                  .values = new_values.tensor,
                  .scale = scale,
                  .softcap = 0,
                  .output = output.data(),
                  .threads = threads});
        return output;
    }

    double score(const std::vector<double>& query, const std::vector<double>& key) const {
        return scale * std::inner_product(query.begin(), query.end(), key.begin(), 0.0);
    }

    // What each entry is chosen by. Those that have slid out get the least.
    std::vector<double> ranks() const {
        const size_t first = slid / rule.entry_tokens;
        std::vector<double> ranks(entries.size(), reading == Reading::by_boxes ? -INFINITY : 0), scores(entries.size());
        for (int q = 0; q < group; ++q) {
            const std::vector<double> query = queries.at(0, q, 0);
            for (size_t i = first; i < scores.size(); ++i) {
                scores[i] = reading == Reading::by_boxes ? 0 : std::exp(score(query, entries[i]));
                for (int c = 0; reading == Reading::by_boxes && c < keys.width; ++c)
                    scores[i] += query[c] * entries[i][query[c] < 0 ? c : keys.width + c];
            }
            const double total =
                std::accumulate(scores.begin(), scores.end(), std::exp(score(query, new_keys.at(0, 0, 0))));
            const double best = *std::max_element(scores.begin() + first, scores.end());
            for (size_t i = first; i < scores.size(); ++i)
                ranks[i] =
                    reading == Reading::by_boxes ? std::max(ranks[i], scores[i] - best) : ranks[i] + scores[i] / total;
        }
        return ranks;
    }

    bool matches(const std::vector<float>& output, const std::vector<bool>& chosen) const {
        bool close = true;
        for (int place = 0; place < tokens * group; ++place) {
            const std::vector<double> query = queries.at(0, place % group, place / group);
            std::vector<double> sum(values.width);
            double total = 0;
            const auto add = [&](const std::vector<double>& key, const std::vector<double>& value) {
                const double weight = std::exp(score(query, key));
                total += weight;
                for (int c = 0; c < values.width; ++c) sum[c] += weight * value[c];
            };
            for (size_t t = 0; t < keys.heads[0].size(); ++t)
                if (chosen.empty() || chosen[(t + slid) / rule.entry_tokens]) add(keys.heads[0][t], values.heads[0][t]);
            for (int t = 0; t <= place / group; ++t) add(new_keys.at(0, 0, t), new_values.at(0, 0, t));
            for (int c = 0; c < values.width; ++c)
                close &= std::abs(output[place * values.width + c] - sum[c] / total) < 5e-4;
        }
        return close;
    }
};

bool is_right(Head& head, const std::string& kernel, int threads) {
    if (head.reading == Reading::whole) return head.matches(head.run(kernel, threads), {});
    const std::vector<double> ranks = head.ranks();
    std::vector<int> order(ranks.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return ranks[a] < ranks[b]; });
    std::vector<bool> chosen(ranks.size());
    if (head.reading == Reading::by_boxes) {
        for (int i = 1; i <= head.rule.top; ++i) chosen[order.end()[-i]] = true;
        return head.matches(head.run(kernel, threads), chosen);
    }
    // Rounding may swap near ties, so the choice is read from the kept tokens, once all pages are in a file by token.
    for (int page = 0; page < head.pages; ++page)
        if (head.keys.slabs[page].data) head.offload(page, true);
    const int record = head.block_bytes / head.page_tokens;
    std::vector<int32_t> tags(head.rule.top, -1);
    Memory records(tags.size() * record);
    const Kept kept{tags.data(), records.data(), record, 0};
    const std::vector<float> first = head.run(kernel, threads, kept);
    for (const int32_t tag : tags) {
        if (tag < 0 || ranks[tag] < 0.93 * ranks[order.end()[-head.rule.top]]) return false;
        chosen[tag] = true;
    }
    return head.matches(first, chosen) && head.matches(head.run(kernel, threads, kept), chosen) &&
           head.matches(head.run(kernel, threads), chosen);
}

bool is_refused(const Head& head, const std::string& kernel) {
    try {
        head.run(kernel, 2);
        return false;
    } catch (const ReadError&) {
        return true;
    }
}

} // namespace

void check_files_and_selection(int seed) {
    generator.seed(seed);
    auto head = std::make_unique<Head>(Reading{seed % 3});
    while (head->reading == Reading::by_sketch && !head->keys.slabs[1].segment.by_token)
        head = std::make_unique<Head>(head->reading);
    for (const std::string& kernel : float_kernel_names())
        record(is_right(*head, kernel, between(1, 3)), "files on " + kernel + " with seed " + std::to_string(seed));
    if (head->reading != Reading::whole) return;
    const int file = fileno(head->file.get()), place = head->stored_bytes + between(0, head->stored_bytes - 1);
    uint8_t byte;
    if (pread(file, &byte, 1, place) != 1) std::abort();
    byte ^= 1 << between(0, 7);
    if (pwrite(file, &byte, 1, place) != 1) std::abort();
    for (const std::string& kernel : float_kernel_names())
        record(is_refused(*head, kernel), "a flipped bit on " + kernel);
    if (ftruncate(file, head->stored_bytes + 8)) return;
    record(is_refused(*head, kernel_names()[0]), "a file that was cut short");
}
