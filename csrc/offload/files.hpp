// Reads from spill files. They are never mapped, so a file that has been cut short is an error and not a signal.
#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace kvfold {

struct ReadError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Extent {
    int file;
    int64_t offset;
    int64_t size;
    uint8_t* to;
};

// Whether any read of this step has had to wait for the disk. Only then is reading ahead worth its calls.
using Coldness = std::atomic<bool>;

// Reads neighbours in one call, and has the disk work on all that is missing at once. It reorders the extents.
void read_extents(std::vector<Extent>& extents, Coldness& is_cold);

// Starts to bring these bytes into the system's cache, and returns.
void read_ahead(int file, int64_t offset, int64_t size);

} // namespace kvfold
