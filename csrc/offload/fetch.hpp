// Hands a head's tokens to a kernel a tile at a time, wherever their pages are.
#pragma once

#include <functional>

#include "attention/tables.hpp"
#include "offload/files.hpp"
#include "tasks.hpp"

namespace kvfold {

// The tokens that a head fetched in its last step, as they lie in the file.
struct Kept {
    int32_t* tags = nullptr; // for each slot, `origin` + its token, or -1
    uint8_t* records = nullptr;
    int64_t record_bytes = 0;
    int origin = 0;
};

class Fetcher {
  public:
    // Called when the thread's scratch memory lists a tile's pieces, with its first token and as many after it as
    // the tile has. No pieces are listed afterwards.
    using Consumer = std::function<void(Range)>;

    // The smallest buffer that a Fetcher works with.
    static size_t least_bytes(const PageSpans& keys) { return keys.block_bytes() ? 2 * keys.block_bytes() + 256 : 0; }

    // `values` may be null. Fetching throws std::invalid_argument if a page of keys is not beside the page of its
    // values, and ReadError if a file cannot be read or does not match its checksums.
    Fetcher(const Kernel& kernel, const PageSpans& keys, const PageSpans* values, size_t head, Bytes buffer,
            Coldness& is_cold);

    // Every tile is of consecutive tokens. If the buffer allows, it is one of the kernel's blocks, so that sums are
    // rounded as they are for pages in memory. While the file is cold, the disk reads ahead of them.
    void stream(Range range, const Consumer& consume);

    // Tiles run on from one range to the next.
    void gather(const Range* first, const Range* last, const Kept& kept, const Consumer& consume);

    // Has the disk start to read the beginning of the range, and returns the first token that it did not ask for.
    int read_ahead(Range range) const;

  private:
    // Packed rows lie in a file one by one, and go into a page here.
    struct Repacking {
        const uint8_t* rows;
        int64_t stride;
        uint8_t* page;
        const Format* format;
        int first, count;
    };
    struct Keeping {
        const uint8_t* record;
        Range token;
    };
    struct Side {
        std::vector<Piece>& pieces;
        uint8_t* open_page = nullptr;
    };

    void fetch(Range range, const Consumer& consume, bool reads_ahead);
    bool add_from_file(const Run& key, const Run* value, const Range& range);
    void add_rows(Side& side, const Run& run, const uint8_t* rows, int64_t stride);
    void flush(const Consumer& consume);

    const Kernel& kernel_;
    const PageSpans& keys_;
    const PageSpans* values_;
    size_t head_;
    Coldness& is_cold_;
    Kept kept_;
    uint8_t *begin_, *end_; // of the buffer
    uint8_t *low_, *high_;  // of its free part: what is read grows from below, and repacked pages from above
    Side key_side_, value_side_;
    Range tile_{0, 0};
    Extent last_block_{-1, 0, 0, nullptr};
    std::vector<Extent> extents_;
    std::vector<Records> unverified_;
    std::vector<Repacking> repackings_;
    std::vector<Keeping> keepings_;
};

} // namespace kvfold
