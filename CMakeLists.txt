cmake_minimum_required(VERSION 3.26)
project(otflow_ext LANGUAGES CXX)

option(OTFLOW_WERROR "Treat compiler warnings as errors" OFF)
option(OTFLOW_AVX2 "Build the AVX2 kernels, on x86-64" ON)
option(OTFLOW_AVX512 "Build the AVX-512 kernels, on x86-64" ON)
option(OTFLOW_EMULATOR "Also build the CUDA kernels for the host emulator, for tests" OFF)
set(OTFLOW_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(OTFLOW_SANITIZE "" CACHE STRING "Sanitizers for the kernels, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

include_directories(csrc)
set(warnings -Wall -Wextra -Wshadow $<$<BOOL:${OTFLOW_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

pybind11_add_module(_kernels NO_EXTRAS csrc/bindings/module.cpp csrc/bindings/transforms.cpp)
# Without errno, a square root is one instruction.
set_source_files_properties(csrc/bindings/transforms.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)
target_compile_definitions(_kernels PRIVATE OTFLOW_THREADED=$<BOOL:${OpenMP_CXX_FOUND}>)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_kernels PRIVATE OpenMP::OpenMP_CXX)
endif()
if(OTFLOW_SANITIZE)
  set(sanitize -fsanitize=${OTFLOW_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  target_compile_options(_kernels PRIVATE ${sanitize})
  target_link_options(_kernels PRIVATE -fsanitize=${OTFLOW_SANITIZE})
endif()

# Compiles the kernels into the namespace `name`; the remaining arguments are compiler flags. The
# linker keeps the first copy of a standard-library inline function, so add the baseline first.
function(add_host_target name)
  add_library(${name} OBJECT csrc/solver/target.cpp)
  string(TOUPPER ${name} upper_name)
  target_compile_definitions(${name} PRIVATE OTFLOW_TARGET=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${sanitize} ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  target_sources(_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
  target_compile_definitions(_kernels PRIVATE OTFLOW_HAS_${upper_name})
endfunction()

add_host_target(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(OTFLOW_AVX2)
    add_host_target(avx2 -mavx2 -mfma)
  endif()
  if(OTFLOW_AVX512)
    add_host_target(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
  endif()
endif()

if(OTFLOW_EMULATOR)
  add_host_target(emulated -DOTFLOW_THREAD_BLOCKS -fno-strict-aliasing)
  add_host_target(emulated_mma -DOTFLOW_THREAD_BLOCKS -DOTFLOW_TENSOR_CORES -fno-strict-aliasing)
endif()

# Compiles the CUDA kernels of `source` into the namespace `name`, for `architectures`.
function(add_cuda_target name source architectures)
  set(library ${name}_kernels)  # `cuda` would shadow the driver's library.
  add_library(${library} OBJECT ${source})
  string(TOUPPER ${name} upper_name)
  set_target_properties(${library} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}"
    CUDA_STANDARD 20
    CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(${library} PRIVATE OTFLOW_TARGET=${name} OTFLOW_THREAD_BLOCKS)
  target_compile_options(${library} PRIVATE --threads=0 -Xcompiler=-Wall,-Wextra
    $<$<BOOL:${OTFLOW_WERROR}>:--Werror=all-warnings>)
  target_link_libraries(_kernels PRIVATE ${library})
  target_compile_definitions(_kernels PRIVATE OTFLOW_HAS_${upper_name})
endfunction()

set(build_cuda ${OTFLOW_CUDA})
if(OTFLOW_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  endif()
  if(NOT (nvcc_banner MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12))
    message(STATUS "Found no nvcc of CUDA 12 or later; building only the CPU kernels")
    set(build_cuda OFF)
  endif()
endif()
if(build_cuda)
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # The last includes PTX, for later devices.
  endif()
  enable_language(CUDA)
  # The static runtime lets the module import on a machine without a driver.
  set_target_properties(_kernels PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
    CUDA_RUNTIME_LIBRARY Static)
  add_cuda_target(cuda csrc/solver/target.cu "${CMAKE_CUDA_ARCHITECTURES}")
  set(mma_architectures ${CMAKE_CUDA_ARCHITECTURES})
  list(FILTER mma_architectures EXCLUDE REGEX "^[5-7][0-9](-|$)")
  if(mma_architectures)
    add_cuda_target(cuda_mma csrc/solver/target_mma.cu "${mma_architectures}")
  endif()
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
endif()
target_compile_definitions(_kernels PRIVATE OTFLOW_CUDA_ARCHITECTURES="${architectures}")

install(TARGETS _kernels LIBRARY DESTINATION otflow_ext)
