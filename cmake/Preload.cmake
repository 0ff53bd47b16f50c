# The preload library. Its stubs are written for x86-64.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  return()
endif()

# Every version of every function that cuda.h declares, and those of the graphics headers that
# vramp has to see.
execute_process(
  COMMAND "${CMAKE_CXX_COMPILER}" -E -P -x c++ -D__CUDA_API_VERSION_INTERNAL "${VRAMP_CUDA_INCLUDE_DIR}/cuda.h"
  OUTPUT_VARIABLE declarations COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "CUresult +cu[A-Z][A-Za-z0-9_]*" functions "${declarations}")
list(TRANSFORM functions REPLACE "CUresult +" "")
list(APPEND functions cuGraphicsGLRegisterBuffer cuGraphicsGLRegisterImage cuGraphicsEGLRegisterImage)
list(REMOVE_DUPLICATES functions)
list(TRANSFORM functions PREPEND "driver_function ")
list(JOIN functions "\n" functions)
set(functions_file "${CMAKE_CURRENT_BINARY_DIR}/generated/driver_functions.s")
file(CONFIGURE OUTPUT "${functions_file}" CONTENT "${functions}\n")

add_library(vramp-preload MODULE preload/preload.cpp)
set_source_files_properties(preload/preload.cpp PROPERTIES OBJECT_DEPENDS "${functions_file}")
target_link_libraries(vramp-preload PRIVATE vramp_internal ${CMAKE_DL_LIBS})
target_compile_definitions(vramp-preload PRIVATE VRAMP_DRIVER_FUNCTIONS_FILE="${functions_file}")
# Sanitizers call dlsym before they are ready, and libstdc++ could shadow a program's newer one.
target_compile_options(vramp-preload PRIVATE
  -fno-sanitize=all -fno-exceptions -fvisibility=hidden -U_GLIBCXX_ASSERTIONS -O2)
target_link_options(vramp-preload PRIVATE -fno-sanitize=all LINKER:--as-needed)
set_target_properties(vramp-preload PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}/lib/vramp")
add_dependencies(vramp-command vramp-preload)
install(TARGETS vramp-preload DESTINATION "${CMAKE_INSTALL_LIBDIR}/vramp")
