cmake_minimum_required(VERSION 3.18...3.30)
project(kvfold LANGUAGES NONE)

option(KVFOLD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(KVFOLD_KERNELS avx512 avx512bw avx2 neon portable CACHE STRING "Those to build, where the architecture has them")

function(refuse reason)
  message(FATAL_ERROR "kvfold cannot compile its kernels: ${reason}. Or install a wheel, which needs no compiler.")
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  refuse("no working C++ compiler was found. Install GCC or Clang")
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  refuse("${CMAKE_CXX_COMPILER_ID} is not supported. Use GCC or Clang, and on Windows use WSL")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(KVFOLD_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    add_compile_options(--param=asan-instrumentation-with-call-threshold=0) # inline checks take minutes to compile
  endif()
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(kvfold_core STATIC csrc/attention/attention.cpp csrc/attention/coding.cpp csrc/isa/dispatch.cpp csrc/offload/fetch.cpp csrc/offload/files.cpp
                               csrc/decoder/linear.cpp csrc/attention/selection.cpp csrc/attention/sparse.cpp csrc/attention/tables.cpp csrc/attention/scores.cpp
                               csrc/decoder/decoder.cpp csrc/decoder/experts.cpp csrc/decoder/mlp.cpp csrc/weights/convert.cpp
                               csrc/attention/decode.cpp csrc/attention/top_tokens.cpp csrc/attention/biases.cpp csrc/attention/reading.cpp)
target_include_directories(kvfold_core PUBLIC csrc)
target_compile_options(kvfold_core PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# Reading these is a third of the work of compiling each file.
target_precompile_headers(kvfold_core PRIVATE <algorithm> <atomic> <cmath> <functional> <memory> <mutex> <optional> <span>
                                              <stdexcept> <string> <thread> <vector>)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(kvfold_core PUBLIC OpenMP::OpenMP_CXX)
endif()

# Only these objects get instruction-set flags, so the module loads on any CPU of the architecture.
function(add_objects symbol source)
  add_library(${symbol} OBJECT csrc/isa/${source})
  target_include_directories(${symbol} PRIVATE csrc)
  target_compile_options(${symbol} PRIVATE -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=fast ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 reports the deliberately undefined operands inside its own intrinsics.
    target_compile_options(${symbol} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  target_compile_definitions(${symbol} PRIVATE KVFOLD_KERNEL=${symbol})
  target_sources(kvfold_core PRIVATE $<TARGET_OBJECTS:${symbol}>)
endfunction()

function(add_kernel name)
  if(name IN_LIST KVFOLD_KERNELS)
    target_compile_definitions(kvfold_core PRIVATE KVFOLD_HAS_${name})
    add_objects(kernel_${name} kernel.cpp ${ARGN})
    add_objects(weights_${name} weight_kernel.cpp ${ARGN})
  endif()
endfunction()

# An extension that only changes how integers are multiplied shares the attention kernel of its base.
include(CheckCXXCompilerFlag)
function(add_extension name base flag)
  check_cxx_compiler_flag(${flag} KVFOLD_COMPILES_${name})
  if(base IN_LIST KVFOLD_KERNELS AND KVFOLD_COMPILES_${name})
    target_compile_definitions(kvfold_core PRIVATE KVFOLD_HAS_${name})
    add_objects(weights_${name} weight_kernel.cpp ${flag} ${ARGN})
  endif()
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__cpp_lib_span span KVFOLD_HAS_CXX20)
if(NOT KVFOLD_HAS_CXX20)
  refuse("${CMAKE_CXX_COMPILER} does not support C++20. Install a newer GCC or Clang")
endif()
check_cxx_symbol_exists(__x86_64__ "" KVFOLD_TARGETS_X86)
check_cxx_symbol_exists(__aarch64__ "" KVFOLD_TARGETS_ARM)
add_kernel(portable)
if(KVFOLD_TARGETS_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel(avx2 -DKVFOLD_AVX2 ${avx2})
  add_extension(avxvnni avx2 -mavxvnni -DKVFOLD_AVX2 ${avx2})
  add_kernel(avx512bw -DKVFOLD_AVX512 ${avx512})
  add_kernel(avx512 -DKVFOLD_AVX512 ${avx512} -mavx512vnni)
elseif(KVFOLD_TARGETS_ARM)
  add_kernel(neon -DKVFOLD_NEON)
  add_extension(sdot neon -march=armv8.2-a+dotprod -DKVFOLD_NEON)
endif()

if(NOT SKBUILD)
  # Outside a Python build, the product is the test program that runs under sanitizers and emulators.
  add_executable(kernel_test tests/native/coded_test.cpp tests/native/kernel_test.cpp tests/native/linear_test.cpp
                             tests/native/offload_test.cpp tests/native/decoder_test.cpp
                             tests/native/weights_test.cpp tests/native/balance_test.cpp)
  target_link_libraries(kernel_test PRIVATE kvfold_core)
  target_compile_options(kernel_test PRIVATE -O1)
  target_precompile_headers(kernel_test PRIVATE tests/native/support.hpp)
  return()
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module Development.SABIModule)
if(NOT Python_Development.Module_FOUND)
  refuse("Python's headers were not found. Install them, which on Debian is the package python3-dev")
endif()
find_package(nanobind CONFIG REQUIRED)
# With nanobind's backend in a package of its own, one module serves every Python from 3.11 on.
nanobind_add_module(_native BACKEND_MODULE nanobind_backend NOSTRIP csrc/python/bindings.cpp
                    csrc/python/bind_attention.cpp csrc/python/bind_decoder.cpp csrc/python/bind_weights.cpp)
target_link_libraries(_native PRIVATE kvfold_core)

# The module uses PyTorch's OpenMP runtime. A second one would fight it for the cores, and on macOS abort the process.
if(APPLE)
  set_target_properties(_native PROPERTIES INSTALL_RPATH @loader_path/../../torch/lib)
  if(OpenMP_CXX_FOUND)
    add_custom_command(TARGET _native POST_BUILD COMMAND install_name_tool -change ${OpenMP_libomp_LIBRARY}
                                                         @rpath/libomp.dylib $<TARGET_FILE:_native>)
  endif()
else()
  set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/../../torch/lib)
endif()
install(TARGETS _native LIBRARY DESTINATION kvfold/kernels)
