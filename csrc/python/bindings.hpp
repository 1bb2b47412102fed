// What the parts of the Python module share. It takes plain buffers, through DLPack or NumPy, and does not link against
// PyTorch. A struct that ends in `Arguments` holds Python's arrays, and so keeps alive what a kernel's struct borrows.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention/attention.hpp"
#include "decoder/linear.hpp"
#include "isa/dispatch.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvfold {

template <class T, class... Shape> using Array = nb::ndarray<T, nb::device::cpu, nb::c_contig, Shape...>;

inline Kind kind_of(nb::dlpack::dtype type) {
    using Code = nb::dlpack::dtype_code;
    const auto is = [type](Code code, int bits) {
        return type.code == uint8_t(code) && type.bits == bits && type.lanes == 1;
    };
    require(is(Code::Float, 32) || is(Code::Float, 16) || is(Code::Bfloat, 16),
            "tensors must be float32, float16 or bfloat16");
    return is(Code::Float, 32) ? Kind::float32 : is(Code::Float, 16) ? Kind::float16 : Kind::bfloat16;
}

using Vector = Array<const float, nb::ndim<1>>;
using Int64s = Array<const int64_t, nb::ndim<1>>;

// A struct that borrows memory, with the Python objects that keep the memory alive.
template <class T> struct Held {
    T value;
    std::vector<nb::object> owners;
};

template <class T> T borrow(const Held<T>& held, std::vector<nb::object>& owners) {
    owners.insert(owners.end(), held.owners.begin(), held.owners.end());
    return held.value;
}

template <class T> std::optional<T> borrow(const Held<T>* held, std::vector<nb::object>& owners) {
    return held ? std::optional(borrow(*held, owners)) : std::nullopt;
}

template <class T> nb::object owner_of(T array) {
    return nb::capsule(new T(std::move(array)), [](void* held) noexcept { delete static_cast<T*>(held); });
}

using HeldWeights = Held<Weights>;

struct BoundMetadata {
    AttentionMetadata metadata;
    std::vector<nb::object> borrowed;
};

void bind_attention(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_decoder(nb::module_& module);

} // namespace kvfold
