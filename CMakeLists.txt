cmake_minimum_required(VERSION 3.22)
project(vramp VERSION 0.2.0 LANGUAGES CXX)

option(VRAMP_PYTHON "Build the Python module" OFF)
option(VRAMP_TESTS "Build the tests" OFF)
option(VRAMP_FUZZER "Build the libFuzzer target; needs Clang" OFF)
option(VRAMP_LARGE_UNITS "Compile the library as two files: less work in all, but only for two cores" "$ENV{CI}")
option(VRAMP_PRECOMPILE "Precompile the headers of libraries" OFF)
option(VRAMP_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Each folder compiles as one file, which makes a clean build several times faster.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)

# What all of the project's own code is compiled with.
add_library(vramp_internal INTERFACE)
target_include_directories(vramp_internal INTERFACE include src)
target_link_libraries(vramp_internal INTERFACE vramp_dependencies)
target_compile_options(vramp_internal INTERFACE
  -Wall -Wextra -Wpedantic -Wconversion -Wshadow -fno-semantic-interposition -fvisibility-inlines-hidden
  $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>  # GCC 12 sees overlaps in std::string that are not there.
  $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>  # It finds them inside libstdc++ 12.
  $<$<BOOL:${VRAMP_WERROR}>:-Werror>)

add_subdirectory(src)
include(cmake/Install.cmake)

if(VRAMP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(VRAMP_PRECOMPILE)
  include(cmake/Precompiled.cmake)
  get_directory_property(folders SUBDIRECTORIES)
  foreach(folder ${folders})
    vramp_precompile_headers(${folder})
  endforeach()
endif()
if(VRAMP_FUZZER)
  add_subdirectory(tests/fuzz)
endif()
