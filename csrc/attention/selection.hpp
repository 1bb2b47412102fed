// Chooses the stored tokens that a single query reads, from the summaries of their pages.
#pragma once

#include "offload/fetch.hpp"

namespace kvfold {

enum class Summary : int32_t {
    sketch, // recall's: a few bits for each channel of each key
    boxes,  // Quest's: the least and the most of each channel, over a few keys
};

// A head's summaries are of `pages` consecutive pages, from its token `origin` on, which may be negative.
struct Summarised {
    int32_t origin;
    int32_t pages;
    int32_t start; // tokens that have left the sliding window
};

struct Rule {
    Summary summary;
    int32_t bits;
    int32_t page_tokens;
    int32_t entry_tokens; // tokens that are chosen together
    int32_t top;          // how many entries are chosen
};

// Summaries that have been checked. It borrows the slabs' memory, and that of the kept tokens.
class Index {
  public:
    // `table` has equally many page ids for each head. With `kept.tags`, each head has `rule.top` slots there.
    Index(Rule rule, int key_width, const std::vector<Slab>& slabs, const std::vector<int32_t>& table,
          std::vector<Summarised> heads, Kept kept, Bytes scratch);

    // Throws std::invalid_argument unless the summaries are of stored keys.
    void check(const PageSpans& keys) const;

    // The tokens from `first_visible` on that are chosen among. Empty if all of them would be.
    Range candidates(size_t head, int first_visible) const;

    Kept kept(size_t head) const;

  private:
    friend class Choice;

    Rule rule_;
    int key_width_, width_;
    size_t columns_;
    std::vector<const uint8_t*> summaries_;
    std::vector<Summarised> heads_;
    Kept kept_;
    Bytes scratch_;
};

// One head's choice in one step. Its parts may be scanned at the same time; `choose` follows.
class Choice {
  public:
    // Takes its scores' memory from the index's scratch, after the `used` bytes, and adds to those.
    Choice(const Index& index, size_t head, Range candidates, const std::vector<Query>& queries, Kind kind, float scale,
           float softcap, size_t& used);

    int blocks() const { return (entries_ + kBlockTokens - 1) / kBlockTokens; }
    void scan(const Kernel& kernel, int first_block, int last_block);

    // Returns the chosen tokens in order. `others` is each query's log-sum-exp over what it reads in any case.
    std::vector<Range> choose(const Kernel& kernel, const float* others);

  private:
    Scan part(int first_block, int last_block);
    std::vector<int> best_tokens(const Kernel& kernel, const float* others);
    std::vector<int> best_boxes() const;
    void assign_slots(std::vector<Range>& tokens) const;

    const Index& index_;
    size_t head_;
    Range candidates_;
    int query_count_;
    float softcap_;
    int first_entry_, entries_;
    uint8_t* output_;
    std::vector<float> queries_, peaks_, totals_;
};

} // namespace kvfold
