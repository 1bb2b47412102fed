// Page tables that have been checked, so that reading through them is safe.
#pragma once

#include <stdexcept>
#include <vector>

#include "attention/coding.hpp"

namespace kvfold {

inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

inline bool is_packed(const Format& format) { return format.kind == Kind::rows || format.kind == Kind::columns; }

// Consecutive tokens of one page.
struct Run {
    const Slab* slab;
    int32_t slot;
    int32_t first;
    int32_t count;
    const float* frame;
};

// The keys, or the values, of many heads. It copies the tables, and borrows the slabs' memory.
class PageSpans {
  public:
    // Each head has `spans_per_head` consecutive spans. A slab that has been freed has no pages.
    // Throws std::invalid_argument unless every span lies in real pages of this width.
    PageSpans(std::vector<Slab> slabs, std::vector<int32_t> table, std::vector<Span> spans, int spans_per_head,
              int width, bool are_keys, Coding coding = {});

    int width() const { return width_; }
    size_t heads() const { return lengths_.size(); }
    int length(size_t head) const { return lengths_[head]; }

    // The first token of the packed page that holds this one, where a range can be cut at no cost; else the token.
    int page_start(size_t head, int token) const;

    bool is_coded() const { return !coding_.programs.empty(); }

    // Whether every page that a span lists is in memory.
    bool is_resident() const { return is_resident_; }
    // The size of the largest block in a file that a span lists, with its checksums.
    size_t block_bytes() const { return block_bytes_; }

    // Returns as many of the head's tokens [begin, end) as lie in the page of token `begin`, which must exist.
    Run run_at(size_t head, int begin, int end) const;

    // Appends the pieces that hold the head's tokens [begin, end), which are in memory.
    void list_pieces(size_t head, int begin, int end, std::vector<Piece>& pieces) const;

  private:
    const Slab& checked_slab(int32_t page) const;
    void check_span(const Span& span, bool are_keys);
    void check_coded(const Slab& slab, size_t entry, int64_t place);
    void list_shared(size_t head, const int32_t* page, int64_t place, Piece& piece) const;
    const uint8_t* address(int32_t page) const;

    std::vector<Slab> slabs_;
    std::vector<int32_t> table_;
    std::vector<Span> spans_;
    std::vector<int> lengths_;
    int spans_per_head_;
    int width_;
    Coding coding_;
    std::vector<Format> parts_;        // each slab's format, as wide as one head's part of it
    const Slab* coded_slab_ = nullptr; // the last that the programs were checked against
    bool is_resident_ = true;
    size_t block_bytes_ = 0;
};

} // namespace kvfold
