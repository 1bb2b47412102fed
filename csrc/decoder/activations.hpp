// A row of float32 for each token.
#pragma once

#include <cstdint>
#include <memory>

namespace kvfold {

// Not initialised, so that its pages cost nothing until they are used.
class Activations {
  public:
    Activations() = default;
    Activations(int64_t tokens, int64_t width) { resize(tokens, width); }

    // The contents are lost. The memory is kept if it is large enough.
    void resize(int64_t tokens, int64_t width) {
        if (tokens * width + 16 > capacity_) floats_.reset(new float[capacity_ = tokens * width + 16]);
        width_ = width;
    }

    float* operator[](int64_t token) const {
        return floats_.get() + -reinterpret_cast<uintptr_t>(floats_.get()) % 64 / sizeof(float) + token * width_;
    }

  private:
    std::unique_ptr<float[]> floats_;
    int64_t capacity_ = 0, width_ = 0;
};

} // namespace kvfold
