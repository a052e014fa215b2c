cmake_minimum_required(VERSION 3.25)
project(ortops LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "ortops needs a C++20 compiler and found none. Install g++ (Debian: apt install g++), or set CXX.")
endif()
enable_language(CXX)

option(ORTOPS_WERROR "Treat warnings as errors" OFF)
option(ORTOPS_PYTHON "Build the Python module" ON)
option(ORTOPS_NATIVE_TESTS "Build the test program in tests/native" OFF)
set(ORTOPS_ONLY_ISA "" CACHE STRING "To shorten a test build: the one instruction set that stands in for all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cpp/cmake/platform.cmake)

if(ORTOPS_PYTHON)
  if(CMAKE_CROSSCOMPILING)
    set(PYBIND11_USE_CROSSCOMPILING ON)
    find_package(Python REQUIRED COMPONENTS Development.Module)
  else()
    find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  endif()
  find_package(pybind11 CONFIG REQUIRED)
else()
  find_package(Python COMPONENTS Interpreter)
endif()
include(cpp/cmake/headers.cmake)

# Contraction is off so that the source alone says which products are fused, and the compiler cannot change a result.
set(cxx_options -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno
                $<$<BOOL:${ORTOPS_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
include_directories(cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets baseline avx2 avx512)
  set(highway_targets HWY_SSE2 HWY_AVX2 HWY_AVX3)
  # Before Ice Lake, a 64-bit division takes up to 90 cycles, which shows in small jobs. Clang avoids it unasked.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-m8bit-idiv>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(instruction_sets neon)
  set(highway_targets HWY_NEON_WITHOUT_AES)
else()
  message(FATAL_ERROR "ortops runs on x86-64 and aarch64, not on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS cpp/*.simd.cc)
file(GLOB_RECURSE plain_sources CONFIGURE_DEPENDS cpp/core/*.cc cpp/gemm/*.cc cpp/ops/*.cc)
list(REMOVE_ITEM plain_sources ${simd_sources})
add_library(kernels STATIC ${plain_sources})
# Parsing these would take half of the build's time.
set(common_headers <algorithm> <array> <cmath> <memory> <mutex> <optional> <span> <string> <variant> <vector>)
target_precompile_headers(kernels PRIVATE ${common_headers})
if(ORTOPS_ONLY_ISA AND NOT ORTOPS_ONLY_ISA IN_LIST instruction_sets)
  message(FATAL_ERROR "ORTOPS_ONLY_ISA: expected one of ${instruction_sets}, got ${ORTOPS_ONLY_ISA}.")
endif()
foreach(isa target IN ZIP_LISTS instruction_sets highway_targets)
  if(ORTOPS_ONLY_ISA AND NOT isa STREQUAL ORTOPS_ONLY_ISA)
    target_compile_definitions(kernels PRIVATE ${isa}=${ORTOPS_ONLY_ISA})  # renames its namespace in the kernel tables
    continue()
  endif()
  add_library(kernels_${isa} OBJECT ${simd_sources})
  target_include_directories(kernels_${isa} SYSTEM PRIVATE ${HIGHWAY_INCLUDE_DIR})
  target_compile_definitions(kernels_${isa} PRIVATE ORTOPS_ISA=${isa} HWY_BASELINE_TARGETS=${target}
                             HWY_COMPILE_ONLY_STATIC HWY_HEADER_ONLY HWY_DISABLE_PCLMUL_AES)
  target_precompile_headers(kernels_${isa} PRIVATE ${common_headers} <hwy/highway.h>)
  # g++ raises false alarms in the intrinsics, and in a precompiled header forgets that Highway silences them.
  # clang-tidy still looks for uninitialised values.
  target_compile_options(kernels_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endforeach()

add_library(ortops SHARED cpp/ort/library.cc cpp/ort/node.cc)
target_include_directories(ortops SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(ortops PRIVATE kernels)
export_the_entry_point_only(ortops)
install(TARGETS ortops LIBRARY DESTINATION ortops RUNTIME DESTINATION ortops)

if(ORTOPS_PYTHON)
  pybind11_add_module(_native NO_EXTRAS cpp/python/module.cc)
  target_link_libraries(_native PRIVATE kernels)
  install(TARGETS _native LIBRARY DESTINATION ortops)
endif()

if(ORTOPS_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()
