#include "offload/fetch.hpp"

#include <cstring>

namespace kvfold {
namespace {

constexpr int64_t kReadAheadBytes = 4 << 20;

int64_t block_offset(const Run& run) { return int64_t{run.slot} * run.slab->stored_block_bytes(); }

bool are_paired(const Run& key, const Run& value) {
    const OffloadSegment &a = key.slab->segment, &b = value.slab->segment;
    return a.place == b.place &&
           (a.place != Place::file ||
            (a.file == b.file && a.by_token == b.by_token && a.block_bytes == b.block_bytes && key.slot == value.slot &&
             key.first == value.first && key.slab->format.tokens == value.slab->format.tokens &&
             key.slab->page_bytes + value.slab->page_bytes == a.block_bytes));
}

// Adds a piece, or lengthens the last one if these plain rows follow on from it.
void append_piece(const Piece& piece, std::vector<Piece>& pieces) {
    if (!pieces.empty()) {
        Piece& last = pieces.back();
        if (last.format == piece.format && last.count + piece.count <= kPieceTokens &&
            last.data + (last.first + last.count) * last.stride == piece.data + piece.first * piece.stride) {
            last.count += piece.count;
            return;
        }
    }
    pieces.emplace_back() = piece;
}

// A row is its groups' scales, their zeros, and its codes, all in 16-bit words.
void repack(const uint8_t* row, const Format& format, uint8_t* page, int index) {
    const int headers = 2 * format.width / format.group, words = format.width * format.bits / 16;
    for (int i = 0; i < headers; ++i) std::memcpy(page + 2 * (i * format.tokens + index), row + 2 * i, 2);
    uint8_t* codes = page + 2 * headers * format.tokens + index / 2 * 4 * words + index % 2 * 2;
    for (int i = 0; i < words; ++i) std::memcpy(codes + 4 * i, row + 2 * (headers + i), 2);
}

} // namespace

Fetcher::Fetcher(const Kernel& kernel, const PageSpans& keys, const PageSpans* values, size_t head, Bytes buffer,
                 Coldness& is_cold)
    : kernel_(kernel), keys_(keys), values_(values), head_(head), is_cold_(is_cold), begin_(buffer.data),
      end_(buffer.data), key_side_{thread_scratch().keys}, value_side_{thread_scratch().values} {
    if (const size_t least = least_bytes(keys)) {
        require(buffer.size >= least, "the fetch buffer is too small");
        // The size must not depend on the address: it decides where tiles end, and so how sums are rounded.
        begin_ += -reinterpret_cast<uintptr_t>(begin_) % 64;
        end_ = begin_ + (buffer.size - 64) / 64 * 64;
    }
    low_ = begin_, high_ = end_;
    key_side_.pieces.clear(), value_side_.pieces.clear();
}

void Fetcher::stream(Range range, const Consumer& consume) {
    fetch(range, consume, true);
    flush(consume);
}

void Fetcher::gather(const Range* first, const Range* last, const Kept& kept, const Consumer& consume) {
    kept_ = kept;
    extents_.reserve(last - first), unverified_.reserve(last - first);
    for (; first < last; ++first) fetch(*first, consume, false);
    flush(consume);
}

int Fetcher::read_ahead(Range range) const {
    Extent wanted{-1, 0, 0, nullptr};
    for (int64_t total = 0; range.begin < range.end && total < kReadAheadBytes;) {
        const Run run = keys_.run_at(head_, range.begin, range.end);
        range.begin += run.count;
        const OffloadSegment& segment = run.slab->segment;
        if (segment.place != Place::file) continue;
        if (segment.file != wanted.file || block_offset(run) != wanted.offset + wanted.size) {
            kvfold::read_ahead(wanted.file, wanted.offset, wanted.size);
            wanted = {segment.file, block_offset(run), 0, nullptr};
        }
        wanted.size += run.slab->stored_block_bytes(), total += run.slab->stored_block_bytes();
    }
    kvfold::read_ahead(wanted.file, wanted.offset, wanted.size);
    return range.begin;
}

void Fetcher::fetch(Range range, const Consumer& consume, bool reads_ahead) {
    // Each stretch is asked for when the one before it is entered.
    for (int entered = range.begin, asked = range.begin; range.begin < range.end;) {
        if (reads_ahead && range.begin >= entered && asked < range.end && is_cold_) {
            entered = std::max(asked, range.begin);
            asked = read_ahead({entered, range.end});
        }
        Run key = keys_.run_at(head_, range.begin, range.end), value = key;
        if (values_) {
            value = values_->run_at(head_, range.begin, range.begin + key.count);
            require(are_paired(key, value), "a page of keys is not beside the page of its values");
        }
        const Place place = key.slab->segment.place;
        int count = place == Place::file ? std::min(value.count, kPieceTokens) : value.count;
        if (const int room = kBlockTokens - (tile_.end - tile_.begin);
            room > 0 && !key_side_.pieces.empty() && key.slab->format.kind <= Kind::bfloat16)
            count = std::min(count, room); // plain rows fill a tile, as they fill a block in the kernel
        key.count = value.count = count;
        if (tile_.end - tile_.begin + count > kBlockTokens) flush(consume);
        if (key_side_.pieces.empty()) tile_ = {range.begin, range.begin};
        if (place == Place::memory) {
            keys_.list_pieces(head_, range.begin, range.begin + count, key_side_.pieces);
            if (values_) values_->list_pieces(head_, range.begin, range.begin + count, value_side_.pieces);
        } else if (place == Place::elsewhere) {
            flush(consume);
        } else if (!add_from_file(key, values_ ? &value : nullptr, range)) {
            flush(consume);
            continue;
        }
        range.begin += count, tile_.end += count;
    }
}

// Queues the read of these tokens and lists their pieces. Returns false if the buffer has no room.
bool Fetcher::add_from_file(const Run& key, const Run* value, const Range& range) {
    const OffloadSegment& segment = key.slab->segment;
    const Format& format = key.slab->format;
    if (!segment.by_token) {
        if (last_block_.file != segment.file || last_block_.offset != block_offset(key)) {
            const int64_t room = (key.slab->stored_block_bytes() + 63) / 64 * 64;
            if (high_ - low_ < room) return false;
            last_block_ = {segment.file, block_offset(key), key.slab->stored_block_bytes(), low_};
            extents_.push_back(last_block_);
            unverified_.push_back({low_, 1, segment.block_bytes, segment.key, segment.stamps[key.slot]});
            low_ += room;
        }
        const auto piece = [](const Run& run, const uint8_t* page) {
            const Format& layout = run.slab->format;
            return Piece{.data = page,
                         .frame = run.frame,
                         .format = &layout,
                         .stride = is_packed(layout) ? 0 : layout.width * layout.bits / 8,
                         .first = run.first,
                         .count = run.count};
        };
        key_side_.pieces.push_back(piece(key, last_block_.to));
        if (value) value_side_.pieces.push_back(piece(*value, last_block_.to + key.slab->page_bytes));
        return true;
    }
    const int64_t record = segment.block_bytes / format.tokens, stride = record + kChecksumBytes;
    const int64_t size = key.count * stride;
    const bool repacks = is_packed(format) || (value && is_packed(value->slab->format));
    if (high_ - low_ < size + (repacks ? segment.block_bytes : 0)) return false;
    const bool is_keepable = range.kept >= 0 && key.count == 1 && record == kept_.record_bytes;
    if (is_keepable && kept_.tags[range.kept] == kept_.origin + range.begin) {
        std::memcpy(low_, kept_.records + range.kept * record, record);
    } else {
        extents_.push_back({segment.file, block_offset(key) + key.first * stride, size, low_});
        unverified_.push_back({low_, key.count, int32_t(record), segment.key, segment.stamps[key.slot] + key.first});
        if (is_keepable) keepings_.push_back({low_, range});
    }
    add_rows(key_side_, key, low_, stride);
    if (value) add_rows(value_side_, *value, low_ + key.slab->page_bytes / format.tokens, stride);
    low_ += size;
    return true;
}

void Fetcher::add_rows(Side& side, const Run& run, const uint8_t* rows, int64_t stride) {
    const Format& format = run.slab->format;
    if (!is_packed(format))
        return append_piece({.data = rows, .format = &format, .stride = stride, .first = 0, .count = run.count},
                            side.pieces);
    const Piece* last = side.pieces.empty() ? nullptr : &side.pieces.back();
    if (!last || last->data != side.open_page || last->format != &format || last->frame != run.frame ||
        last->count + run.count > std::min(format.tokens, kPieceTokens)) {
        side.open_page = high_ -= run.slab->page_bytes;
        side.pieces.push_back(
            {.data = side.open_page, .frame = run.frame, .format = &format, .stride = 0, .first = 0, .count = 0});
    }
    repackings_.push_back({.rows = rows,
                           .stride = stride,
                           .page = side.open_page,
                           .format = &format,
                           .first = side.pieces.back().count,
                           .count = run.count});
    side.pieces.back().count += run.count;
}

void Fetcher::flush(const Consumer& consume) {
    if (key_side_.pieces.empty()) return;
    if (!extents_.empty()) read_extents(extents_, is_cold_);
    if (!std::all_of(unverified_.begin(), unverified_.end(), kernel_.are_intact))
        throw ReadError("it does not match its checksums, so something else has changed it");
    for (const auto& [record, token] : keepings_) {
        std::memcpy(kept_.records + token.kept * kept_.record_bytes, record, kept_.record_bytes);
        kept_.tags[token.kept] = kept_.origin + token.begin;
    }
    for (const Repacking& rows : repackings_)
        for (int i = 0; i < rows.count; ++i)
            repack(rows.rows + i * rows.stride, *rows.format, rows.page, rows.first + i);
    link_prefetches(key_side_.pieces), link_prefetches(value_side_.pieces);
    consume(tile_);
    extents_.clear(), unverified_.clear(), keepings_.clear(), repackings_.clear();
    for (Side* side : {&key_side_, &value_side_}) side->pieces.clear(), side->open_page = nullptr;
    low_ = begin_, high_ = end_;
    last_block_.file = -1;
}

} // namespace kvfold
