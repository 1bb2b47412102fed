#include "attention/coding.hpp"

#include "attention/tables.hpp"

namespace kvfold {
namespace {

struct Checker {
    const Coding& coding;
    int width, tokens;
    int64_t page_bytes;

    void within(int32_t operand, int64_t count) const {
        const int64_t sizes[] = {page_bytes / 2, coding.header_bytes / 2, coding.book_floats, 0};
        require(operand >= 0 && (operand >> 2) + count <= sizes[operand & 3], "a step reads outside its data");
    }
    void halves(int32_t operand, int64_t count) const {
        within(operand, count);
        require(Space(operand & 3) != Space::book, "a step needs 16-bit numbers, and the book has none");
    }
    void floats(int32_t operand, int64_t count) const {
        within(operand, count);
        require(Space(operand & 3) == Space::book, "a step needs numbers from the book");
    }
    void optional(int32_t operand, int64_t count) const {
        if (operand >= 0) within(operand, count);
    }

    void check(const Instruction& step, bool is_last) const {
        const auto in = [](int64_t value, int64_t most) { return value >= 0 && value <= most; };
        require(in(step.row, kMaxWidth) && step.rows > 0 && in(step.rows, kMaxWidth - step.row) &&
                    in(step.token, tokens) && in(step.tokens, tokens - step.token) && step.token % kCodeBlock == 0 &&
                    step.tokens % kCodeBlock == 0 && in(step.first, 1 << 24) && in(step.count, 1 << 16),
                "a step lies outside its tile");
        const int64_t rows = step.rows, count = step.count;
        switch (step.op) {
        case Op::codes:
            require(count <= (step.table < 0 ? 8 : 4), "codes have up to 8 bits, or 4 with a table");
            halves(step.source, (step.first + rows * count + 31) / 32 * 2 * step.tokens);
            if (step.table >= 0) floats(step.table, kMostLevels);
            [[fallthrough]];
        case Op::scale_rows:
            return optional(step.scale, rows), optional(step.zero, rows);
        case Op::halves:
            return halves(step.source, rows * tokens);
        case Op::scale_tokens:
            if (step.zero >= 0) halves(step.zero, step.tokens);
            return halves(step.scale, step.tokens), optional(step.table, rows);
        case Op::outliers:
            return halves(step.table, 2), halves(step.source, count), halves(step.scale, count);
        case Op::exact_tokens:
            return halves(step.table, count), halves(step.source, count * rows);
        case Op::add_product:
            require(count > 0 && count <= kMaxPageTokens && rows % kCodeBlock == 0, "a product's rank is out of range");
            return halves(step.table, rows * count), halves(step.source, count * tokens);
        case Op::project:
            require(count > 0 && count <= kMaxWidth, "a projection's rank is out of range");
            return floats(step.table, rows * count);
        case Op::rotate:
            require(is_last && count == coding.pairs && 2 * count <= width && coding.turns,
                    "a rotation comes last, and needs the turns of its pairs");
            return floats(step.table, 2 * count * tokens);
        }
        require(false, "unknown step");
    }
};

} // namespace

void Coding::check(int width, int tokens, int64_t page_bytes) const {
    for (const Program& program : programs) {
        require(program.begin < program.end && (program.end[-1].op == Op::rotate) == (turns != nullptr),
                "a program is empty, or does not match the turns");
        for (const Instruction* step = program.begin; step < program.end; ++step)
            Checker{*this, width, tokens, page_bytes}.check(*step, step + 1 == program.end);
    }
}

} // namespace kvfold
