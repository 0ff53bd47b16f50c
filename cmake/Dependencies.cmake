# Everything is header-only or static, so that a built vramp needs only libc and libstdc++.

find_package(Threads REQUIRED)

set(VRAMP_DOWNLOADS "${PROJECT_BINARY_DIR}/downloads" CACHE PATH
  "Where Debian packages that are not installed get unpacked")

# Finds a header (KIND path) or a library. If it is not installed, the distribution's PACKAGE is
# unpacked into VRAMP_DOWNLOADS, which needs no root, so that a bare `pip install .` works.
function(vramp_require variable kind name package)
  set(hints "${VRAMP_DOWNLOADS}/usr/include" "${VRAMP_DOWNLOADS}/usr/lib"
    "${VRAMP_DOWNLOADS}/usr/include/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu"
    "${VRAMP_DOWNLOADS}/usr/lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu")
  if(${variable} AND NOT EXISTS "${${variable}}")
    unset(${variable} CACHE)
  endif()
  cmake_language(CALL find_${kind} ${variable} "${name}" PATHS ${hints})
  if(NOT ${variable})
    message(STATUS "${name} is not installed; unpacking ${package}")
    execute_process(COMMAND sh "${PROJECT_SOURCE_DIR}/scripts/unpack-package.sh" "${VRAMP_DOWNLOADS}" ${package})
    cmake_language(CALL find_${kind} ${variable} "${name}" PATHS ${hints})
  endif()
  if(NOT ${variable})
    message(FATAL_ERROR "vramp needs ${name}. Install ${package}, or your distribution's equivalent.")
  endif()
endfunction()

vramp_require(VRAMP_FMT_INCLUDE_DIR path fmt/format.h libfmt-dev)
vramp_require(VRAMP_SPDLOG_INCLUDE_DIR path spdlog/logger.h libspdlog-dev)
vramp_require(VRAMP_JSON_INCLUDE_DIR path nlohmann/json.hpp nlohmann-json3-dev)
vramp_require(VRAMP_CLI11_INCLUDE_DIR path CLI/CLI.hpp libcli11-dev)
vramp_require(VRAMP_XXHASH_INCLUDE_DIR path xxhash.h libxxhash-dev)
vramp_require(VRAMP_PROTOZERO_INCLUDE_DIR path protozero/pbf_reader.hpp libprotozero-dev)
vramp_require(VRAMP_URING_INCLUDE_DIR path liburing.h liburing-dev)
vramp_require(VRAMP_URING_LIBRARY library liburing.a liburing-dev)
vramp_require(VRAMP_CURL_INCLUDE_DIR path curl/curl.h libcurl4-openssl-dev)  # Opened at run time.

add_library(vramp_dependencies INTERFACE)
target_include_directories(vramp_dependencies SYSTEM INTERFACE
  "${VRAMP_FMT_INCLUDE_DIR}" "${VRAMP_SPDLOG_INCLUDE_DIR}" "${VRAMP_JSON_INCLUDE_DIR}"
  "${VRAMP_CLI11_INCLUDE_DIR}" "${VRAMP_XXHASH_INCLUDE_DIR}" "${VRAMP_URING_INCLUDE_DIR}"
  "${VRAMP_PROTOZERO_INCLUDE_DIR}" "${VRAMP_CURL_INCLUDE_DIR}")
target_compile_definitions(vramp_dependencies INTERFACE FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL= XXH_INLINE_ALL)

# Where NVIDIA's wheels may be.
function(vramp_python_path variable)
  find_package(Python COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(sys.path), end='')"
    OUTPUT_VARIABLE folders)
  set(${variable} "${folders}" PARENT_SCOPE)
endfunction()

# Of CUDA, only headers and the compiler are needed: from a toolkit, else from NVIDIA's wheels.
function(vramp_require_cuda variable kind name wheel)
  cmake_language(CALL find_${kind} ${variable} "${name}" HINTS ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda PATH_SUFFIXES include bin)
  if(NOT ${variable})
    vramp_python_path(python_path)
    cmake_language(CALL find_${kind} ${variable} "${name}" PATHS ${python_path}
      PATH_SUFFIXES nvidia/cu13/include nvidia/cu13/bin nvidia/cuda_runtime/include nvidia/nvtx/include)
  endif()
  if(NOT ${variable})
    message(FATAL_ERROR "vramp needs ${name}. Run `pip install ${wheel}`, or install a CUDA toolkit.")
  endif()
endfunction()

vramp_require_cuda(VRAMP_CUDA_INCLUDE_DIR path cuda.h nvidia-cuda-runtime)
vramp_require_cuda(VRAMP_NVTX_INCLUDE_DIR path nvtx3/nvToolsExt.h nvidia-nvtx)
vramp_require_cuda(VRAMP_NVCC program nvcc nvidia-cuda-nvcc)
