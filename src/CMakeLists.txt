# The build tree has the layout of the Python package, so both find their parts the same way.
set(package "${PROJECT_BINARY_DIR}/vramp")

# Makes the object library vramp_NAME of that folder, and of any further ones.
function(vramp_folder name)
  list(TRANSFORM ARGV APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  string(REPLACE / _ name ${name})
  add_library(vramp_${name} OBJECT ${sources})
  target_link_libraries(vramp_${name} PRIVATE vramp_internal)
endfunction()

add_library(vramp SHARED)
add_library(vramp::vramp ALIAS vramp)
set(units "device+base+transfer+snapshot+io+format+remote+memory+c+compat/carma"
  "protocol+scheduler+ipc+model+suspend+program+agent+interpose")
if(NOT VRAMP_LARGE_UNITS)
  string(REPLACE + ";" units "${units}")
endif()
foreach(unit ${units})
  string(REPLACE + ";" folders ${unit})
  vramp_folder(${folders})
  string(REGEX REPLACE "\\+.*" "" name ${unit})
  string(REPLACE / _ name ${name})
  target_include_directories(vramp_${name} SYSTEM PRIVATE "${VRAMP_CUDA_INCLUDE_DIR}" "${VRAMP_NVTX_INCLUDE_DIR}")
  target_compile_definitions(vramp_${name} PRIVATE VRAMP_VERSION="${PROJECT_VERSION}")
  target_sources(vramp PRIVATE $<TARGET_OBJECTS:vramp_${name}>)
endforeach()

include(../cmake/Kernels.cmake)
set(kernel "${CMAKE_CURRENT_BINARY_DIR}/kernels")
vramp_compile_kernels("${CMAKE_CURRENT_SOURCE_DIR}/device/cuda/kernels.cu" "${kernel}"
  device/cuda/pause_mailbox.hpp device/cuda/packing.cuh device/packing.hpp)
target_compile_definitions(vramp_device PRIVATE VRAMP_KERNEL_FILES="${kernel}")
set_source_files_properties(device/cuda/kernel_module.cpp PROPERTIES
  OBJECT_DEPENDS "${kernel}.fatbin;${kernel}.ptx" SKIP_UNITY_BUILD_INCLUSION ON)

target_compile_features(vramp PUBLIC cxx_std_20)
target_include_directories(vramp PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(vramp PRIVATE "${VRAMP_URING_LIBRARY}" rt Threads::Threads ${CMAKE_DL_LIBS})
# Its threads run until the process ends, so it must never be unloaded. Its agent must never need the
# loader's lock, so nothing is bound late.
target_link_options(vramp PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" "LINKER:-z,nodelete,-z,now")
set_target_properties(vramp PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${package}/lib" LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# Programs find the library relative to themselves, so every tree can be moved.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

vramp_folder(keeper)
add_executable(vramp-keeper $<TARGET_OBJECTS:vramp_keeper>)
target_link_libraries(vramp-keeper PRIVATE vramp)
set_target_properties(vramp-keeper PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${package}/lib/vramp" INSTALL_RPATH "$ORIGIN/..")

add_executable(vramp-command)
vramp_folder(cli)
vramp_folder(bench doctor saving)
target_sources(vramp-command PRIVATE $<TARGET_OBJECTS:vramp_cli> $<TARGET_OBJECTS:vramp_bench>)
# Makes NAME_text.hpp, which has the contents of a file NAME.* as `constant`.
function(vramp_embed file constant)
  file(READ ${file} contents)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  get_filename_component(name ${file} NAME_WE)
  configure_file(../cmake/embedded_text.hpp.in generated/${name}_text.hpp @ONLY)
endfunction()
vramp_embed(bench/training_step.txt kTrainingStepText)
vramp_embed(bench/suspended_program.py kSuspendedProgramText)
vramp_embed(bench/ipc_program.py kIpcProgramText)
vramp_embed(cli/completions/bash.sh kBashText)
vramp_embed(cli/completions/fish.sh kFishText)
vramp_embed(cli/completions/zsh.sh kZshText)
foreach(edge cli bench)
  target_include_directories(vramp_${edge} SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
endforeach()
target_link_libraries(vramp-command PRIVATE vramp Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(vramp-command vramp-keeper)
file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(vramp-command PROPERTIES
  OUTPUT_NAME vramp RUNTIME_OUTPUT_DIRECTORY "${package}/bin" INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

# What pip puts on PATH.
add_executable(vramp-launcher launcher/launcher.cpp)
target_link_libraries(vramp-launcher PRIVATE vramp_internal)

include(../cmake/Cufile.cmake)
include(../cmake/Preload.cmake)

if(VRAMP_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS python/*.cpp)
  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN vramp ${bindings})
  target_link_libraries(_core PRIVATE vramp vramp_internal)
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${package}" INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  file(GLOB_RECURSE python_files CONFIGURE_DEPENDS python/vramp/*.py python/vramp/*.pyi)
  file(COPY python/vramp/ DESTINATION "${package}" PATTERN __pycache__ EXCLUDE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${python_files})
endif()
