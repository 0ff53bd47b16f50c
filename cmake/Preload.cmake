# The preload library. Its stubs are written for x86-64.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  return()
endif()

include("${CMAKE_CURRENT_LIST_DIR}/DriverFunctions.cmake")
list(TRANSFORM functions PREPEND "driver_function ")
list(JOIN functions "\n" functions)
# The compiler does not track what the assembler includes, so another list gets another name.
string(MD5 digest "${functions}")
set(functions_file "${CMAKE_CURRENT_BINARY_DIR}/generated/driver_functions_${digest}.s")
file(CONFIGURE OUTPUT "${functions_file}" CONTENT "${functions}\n")

add_library(vramp-preload MODULE preload/preload.cpp)
target_link_libraries(vramp-preload PRIVATE vramp_internal ${CMAKE_DL_LIBS})
target_compile_definitions(vramp-preload PRIVATE VRAMP_DRIVER_FUNCTIONS_FILE="${functions_file}")
# Sanitizers call dlsym before they are ready, and libstdc++ could shadow a program's newer one.
target_compile_options(vramp-preload PRIVATE
  -fno-sanitize=all -fno-exceptions -fvisibility=hidden -U_GLIBCXX_ASSERTIONS -O2)
target_link_options(vramp-preload PRIVATE -fno-sanitize=all LINKER:--as-needed)
set_target_properties(vramp-preload PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}/lib/vramp")
add_dependencies(vramp-command vramp-preload)
install(TARGETS vramp-preload DESTINATION "${CMAKE_INSTALL_LIBDIR}/vramp")
