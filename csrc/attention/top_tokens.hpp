// Fills a draft cache with a head's most attended tokens while attention reads them, which saves a second read.
#pragma once

#include <mutex>

#include "attention/tables.hpp"

namespace kvfold {

// Plain 16-bit pages in memory that nothing else refers to. A head has a slot for each token to keep, and then one for
// each new token. A head without slots is skipped.
struct DraftPages {
    PageSpans keys, values;
};

class TopTokens {
  public:
    // Throws std::invalid_argument if the head has fewer slots than new tokens.
    TopTokens(const DraftPages& pages, size_t head, int stored, int new_tokens);

    // Offers the stored tokens from `first` on, which these pieces hold. Any thread may call it.
    void offer(const std::vector<Piece>& keys, const std::vector<Piece>& values, int first, const float* logits);

    void write_new(int token, const Piece& key, const Piece& value) const;

  private:
    struct Entry {
        float logit;
        int slot;
    };

    void write(const PageSpans& side, int slot, const Piece& source, int row) const;

    const DraftPages& pages_;
    size_t head_;
    int stored_, slots_;
    std::mutex lock_;
    std::vector<Entry> kept_; // a heap, with the least attended token on top
};

} // namespace kvfold
