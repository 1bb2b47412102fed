#include "offload/files.hpp"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <tuple>

namespace kvfold {
namespace {

constexpr int64_t kMostGap = 4095;       // copying this much in vain still costs less than another call
constexpr int64_t kMostAdvice = 1 << 17; // Linux cuts a longer one down to the device's read-ahead
constexpr int kMostParts = 128;

// Extents [first, last) of one file, and the gaps between them.
struct Read {
    const Extent *first, *last;

    int64_t size() const { return last[-1].offset + last[-1].size - first->offset; }
};

// Returns false if the system would have to wait for the disk.
bool read_if_cached([[maybe_unused]] const Read& read) {
#if defined(RWF_NOWAIT)
    uint8_t gap[kMostGap];
    iovec parts[2 * kMostParts];
    int count = 0;
    for (const Extent* extent = read.first; extent < read.last; ++extent) {
        const int64_t skipped = extent == read.first ? 0 : extent->offset - extent[-1].offset - extent[-1].size;
        if (skipped) parts[count++] = {gap, size_t(skipped)};
        if (count && !skipped && extent[-1].to + extent[-1].size == extent->to)
            parts[count - 1].iov_len += extent->size;
        else parts[count++] = {extent->to, size_t(extent->size)};
    }
    ssize_t got = preadv2(read.first->file, parts, count, read.first->offset, RWF_NOWAIT);
    // Not every file system can tell.
    if (got < 0 && errno != EAGAIN) got = preadv(read.first->file, parts, count, read.first->offset);
    return got == read.size();
#else
    return false;
#endif
}

void read_waiting(Extent rest) {
    while (rest.size > 0) {
        const ssize_t got = pread(rest.file, rest.to, rest.size, rest.offset);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) throw ReadError(std::generic_category().message(errno));
        if (got == 0) throw ReadError("the file has been cut short");
        rest = {rest.file, rest.offset + got, rest.size - got, rest.to + got};
    }
}

} // namespace

void read_ahead([[maybe_unused]] int file, [[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) {
#if defined(POSIX_FADV_WILLNEED)
    for (int64_t done = 0; done < size; done += kMostAdvice)
        posix_fadvise(file, offset + done, std::min(kMostAdvice, size - done), POSIX_FADV_WILLNEED);
#endif
}

void read_extents(std::vector<Extent>& extents, Coldness& is_cold) {
    const auto before = [](const Extent& a, const Extent& b) {
        return std::tie(a.file, a.offset) < std::tie(b.file, b.offset);
    };
    if (!std::is_sorted(extents.begin(), extents.end(), before)) std::sort(extents.begin(), extents.end(), before);
    std::vector<Read> missing;
    const Extent* const end = extents.data() + extents.size();
    for (Read read{extents.data(), extents.data()}; read.first < end; read.first = read.last) {
        const auto is_near = [&](const Extent& next) {
            const int64_t gap = next.offset - read.first->offset - read.size();
            return next.file == read.first->file && gap >= 0 && gap <= kMostGap;
        };
        ++read.last;
        while (read.last < end && read.last - read.first < kMostParts && is_near(*read.last)) ++read.last;
        if (read_if_cached(read)) continue;
        read_ahead(read.first->file, read.first->offset, read.size());
        missing.push_back(read);
    }
    if (!missing.empty()) is_cold = true;
    for (const Read& read : missing) std::for_each(read.first, read.last, read_waiting);
}

} // namespace kvfold
