// How the coded pages of some heads are decoded.
#pragma once

#include <vector>

#include "types.hpp"

namespace kvfold {

// Head h has program h % programs.size(). Heads may list the same pages, and each takes its own part of their rows.
struct Coding {
    std::vector<Program> programs;
    int row_width = 0;
    int64_t book_floats = 0;
    int64_t header_bytes = 0;
    std::vector<int32_t> headers; // for each entry of the page table, if there are any
    const float* turns = nullptr; // [pages, 2, pairs]: the cosines and sines of each page's first position
    int64_t turn_pages = 0;
    int64_t pairs = 0;

    // Throws std::invalid_argument unless every step stays within its tile, and within such a page.
    void check(int width, int tokens, int64_t page_bytes) const;
};

} // namespace kvfold
