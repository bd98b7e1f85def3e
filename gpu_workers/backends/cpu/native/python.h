// Reads Python's objects. Python owns all arrays, and keeps them alive as long as the program that uses them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "step.h"

namespace PATH_NAMESPACE {

namespace nb = nanobind;

using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using PackedWords = nb::ndarray<int32_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using CacheWords = nb::ndarray<int32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

const float* data_or_null(const std::optional<Floats>& array) { return array ? array->data() : nullptr; }

// Reads an attribute of a Python object. None reads as an empty span. A span lives as long as the object.
template <class Value>
Value read(nb::handle object, nb::handle name) {
  const nb::object value = nb::getattr(object, name);
  if constexpr (std::is_same_v<Value, Int32Span>) {
    if (value.is_none()) return {};
    const Indices array = nb::cast<Indices>(value);
    return {array.data(), array.size()};
  } else if constexpr (std::is_same_v<Value, std::string_view>) {
    if (value.is_none()) return {};
    const nb::bytes bytes = nb::cast<nb::bytes>(value);
    return {bytes.c_str(), bytes.size()};
  } else {
    return nb::cast<Value>(value);
  }
}

// An attribute's name as a Python string that is made only once.
#define NAME(name) ([] { static const nb::handle interned = PyUnicode_InternFromString(#name); return interned; }())

}  // namespace PATH_NAMESPACE
