// The plain data that describes one attention call. docs/architecture.md has the byte layouts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "weights/format.hpp"

namespace kvfold {

constexpr int kCodeBlock = 16;      // codes are packed, and widths padded, in blocks of this many
constexpr int kMaxWidth = 1024;     // channels of a key or value
constexpr int kMaxPageTokens = 128; // of a packed page
constexpr int kPieceTokens = 64;    // longer runs of rows are cut to this, so that a tile stays in L1
constexpr int kSlotBits = 20;       // a page id is (slab << kSlotBits) | slot
constexpr int32_t kSlotMask = (1 << kSlotBits) - 1;

enum class Kind : int32_t {
    float32,
    float16,
    bfloat16,
    rows,    // codes, a row for each token, with a scale and a zero for each group of channels
    columns, // codes, a row for each channel, with a scale and a zero for each row
    words,   // not tokens: a summary of a page of keys
    coded,   // bytes that a program decodes
};

struct Format {
    Kind kind;
    int32_t bits; // of one number
    int32_t tokens;
    int32_t width;
    int32_t group; // codes that share a scale
};

enum class Place : int32_t {
    memory,
    file,
    elsewhere, // another process attends to these tokens, so they are skipped
};

constexpr int kChecksumBytes = 4;

// In a file, each slot is a block that holds a page of keys and the page of their values. It is one record, or one for
// each token, and a checksum follows every record.
struct OffloadSegment {
    Place place = Place::memory;
    int32_t file = -1;
    int32_t block_bytes = 0;       // without the checksums
    int32_t by_token = 0;          // each token's key row and then its value row, instead of one page after the other
    const uint32_t* key = nullptr; // of the hash: a record's words, rounded up to an even number
    const uint32_t* stamps = nullptr; // for each slot
};

// Consecutive records of one block, as they were read from its file.
struct Records {
    const uint8_t* data;
    int32_t count;
    int32_t bytes; // of each, without its checksum
    const uint32_t* key;
    uint32_t stamp; // the block's, plus the index of the first record
};

struct Slab {
    const uint8_t* data;
    int64_t pages;
    int64_t page_bytes;
    Format format;
    OffloadSegment segment = {};

    int records() const { return segment.by_token ? format.tokens : 1; }
    int64_t stored_block_bytes() const { return int64_t{segment.block_bytes} + kChecksumBytes * records(); }
};

// `count` tokens, from token `first` of the pages that are listed from `table[entry]` on.
struct Span {
    int32_t entry;
    int32_t first;
    int32_t count;
    int32_t frame; // a page of two float32 rows, offsets and scales, that packed rows are relative to; or -1
};

// Where a sequence's new tokens lie in the query, key and value tensors.
struct Sequence {
    int32_t row;
    int32_t start;
    int32_t count;
};

// [rows, heads, tokens, head_dim] with contiguous channels. Strides are in bytes.
struct Tensor {
    const uint8_t* data;
    Kind kind;
    int64_t shape[4];
    int64_t strides[3];
};

constexpr int kMaxRowWidth = 1 << 16; // of a page that several heads share
constexpr int kMostLevels = 16;
constexpr int kCodedTileFloats = kMaxWidth * kMaxPageTokens;

// paging/programs.py says what each step does with its fields.
enum class Op : int32_t {
    codes,
    halves,
    scale_rows,
    scale_tokens,
    outliers,
    exact_tokens,
    add_product,
    project,
    rotate,
};

// An operand is (index << 2) | space, or -1. Pages and headers hold 16-bit words, and the book floats.
enum class Space : int32_t { page, header, book };

struct Instruction {
    Op op;
    int32_t row, rows, token, tokens; // of the tile
    int32_t first, count;
    int32_t source = -1, table = -1, scale = -1, zero = -1; // operands
};

struct Program {
    const Instruction *begin, *end;
    const float* book;
    int32_t column; // where the head's part of a plain row begins
};

// Consecutive tokens of one page, or of the new keys or values.
struct Piece {
    const uint8_t* data;
    const uint8_t* ahead; // the data of a later piece, to prefetch
    const float* frame;   // or for a coded page, the turn to its first position
    const Format* format;
    int64_t stride; // bytes between the rows of a plain format
    int32_t first;
    int32_t count;
    const Program* program = nullptr;
    const uint8_t* header = nullptr; // which coded pages of one block share
};

// One query head at one token. It sees the keys in [begin, end).
struct Query {
    const uint8_t* data;
    int32_t begin;
    int32_t end;
};

constexpr int kBlockTokens = 512;                            // keys scored between two softmax updates
constexpr int kScoreSlack = 16;                              // vectors may reach this far outside a row
constexpr int kScoreStride = kBlockTokens + 3 * kScoreSlack; // also keeps rows off each other's cache sets

// How the weights that many queries give a key, exp(score - log-sum-exp), become one number.
enum class Reduction : int32_t {
    sum,
    max,
    votes, // how many exceed 1, for a log-sum-exp that has been lowered by the threshold
};

// Some queries of one KV head against a range of its keys.
struct Task {
    const Query* queries;
    int32_t query_count;
    Kind query_kind;
    const Piece* keys;
    int32_t key_pieces;
    const Piece* values;
    int32_t first_key; // the index of the first piece's first token
    int32_t key_width;
    int32_t value_width;
    float scale;
    float softcap; // 0 for none

    // Scratch memory
    float* scaled_queries; // [query_count, the queries' width]
    float* scores;         // [query_count, kScoreStride], and twice that if it is latent
    float* tiles;          // [2, kPieceTokens, the larger width], or for coded pages [2, kCodedTileFloats]
    float* block_sums;     // [query_count, value_width]

    // The running softmax, which the task continues: the answer is weighted / total, and its log-sum-exp is
    // peak + log(total).
    float* weighted; // [query_count, value_width]
    float* peak;     // [query_count]
    float* total;    // [query_count]

    // With `key_scores`, the task reads no values and keeps no softmax. It reduces its weights into each key's entry.
    float* key_scores;        // [the head's keys], or null
    const float* log_sum_exp; // [query_count]
    Reduction reduction;

    // In MLA a query is longer than a key, and its remaining channels are scored against the value.
    bool is_latent;

    int32_t dilation = 1; // a query sees only the keys that lie a multiple of this before its last one

    // In a decode step, the queries of one token. The arithmetic is chosen for that many, however many drafts follow.
    int32_t step_queries = 0;
    float* key_logits = nullptr; // [the pieces' tokens + kScoreSlack]: each key's scores, summed over the queries

    // The first `bias_count` of the pieces' tokens have a number added to their scores, after any soft cap.
    const float* biases = nullptr;
    int32_t bias_count = 0;
};

constexpr int kSketchBlock = 32; // a sketch's channels are padded to a multiple of this

// The queries of one KV head at one token, against the summaries of consecutive pages of its keys.
struct Scan {
    const float* queries; // [query_count, width], scaled
    int32_t query_count;
    int32_t width;
    const uint8_t* const* summaries;
    int32_t pages;
    int32_t readable; // summaries, of which those past `pages` are only prefetched
    int32_t entries;  // of a summary: tokens in a sketch, or boxes
    int32_t bits;     // of a sketch's codes
    int32_t begin;    // earlier entries get no weight
    float softcap;
    float* scores; // scratch memory, [query_count, kScoreStride]

    // A row for each query, `stride` numbers apart. From sketches, bfloat16 exp(score - its block's peak), where a
    // block is kBlockTokens entries. From boxes, float32 upper bounds of the score.
    void* output;
    int64_t stride;
    float* peaks;  // [blocks, query_count]
    float* totals; // [blocks, query_count]
};

constexpr int kFewRows = 12;   // with more queries, copying the keys or values into a tile pays for itself
constexpr int kFewInputs = 24; // the same, for the rows that a linear layer gets
constexpr int kMaxFeatures = 1 << 20;

// result = input times the transposed weights. `inputs` and `outputs` are multiples of kCodeBlock.
struct Product {
    const float* input;     // [rows, inputs]
    const uint8_t* weights; // [outputs, inputs]
    Kind kind;
    int32_t rows, inputs, outputs;
    float* result;
    int32_t result_stride;
};

enum class Activation : int32_t { silu, gelu_tanh };

// What is compiled once for each instruction set.
struct Kernel {
    void (*attend)(const Task&);
    // Writes a piece's tokens to `rows` as float32. `tiles` is scratch memory, [2, kMaxPageTokens, width].
    void (*unpack)(const Piece&, float* tiles, float* rows);
    void (*scan_sketches)(const Scan&);
    void (*scan_boxes)(const Scan&);
    // Replaces the first row of a scan of sketches by numbers that are ordered as the sums of each entry's weights,
    // every weight multiplied by what `peaks` now holds for its block.
    void (*add_weights)(const Scan&);
    void (*multiply)(const Product&);
    void (*apply_gate)(Activation, float* gate, const float* up, int64_t count); // gate = activation(gate) * up
    void (*apply_softcap)(float cap, float* logits, int count);
    void (*widen)(Kind, const uint8_t* row, int count, float* result);
    void (*narrow)(const float* row, int count, uint16_t* result);
    bool (*are_intact)(const Records&);
    const WeightKernel* weights; // which dispatch.cpp fills in
};

} // namespace kvfold
