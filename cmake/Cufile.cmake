# The drop-in for NVIDIA's libcufile, alone in its folder so that LD_LIBRARY_PATH can name that.
# A toolkit's header may be older than the one whose functions it has, so the wheel's comes first.
vramp_python_path(python_path)
find_path(VRAMP_CUFILE_INCLUDE_DIR cufile.h HINTS ${python_path} "${VRAMP_CUDA_INCLUDE_DIR}"
  PATH_SUFFIXES nvidia/cu13/include)
if(VRAMP_CUFILE_INCLUDE_DIR)
  file(STRINGS "${VRAMP_CUFILE_INCLUDE_DIR}/cufile.h" is_recent REGEX cuFileGetStatsL3)
endif()
if(NOT is_recent)
  message(FATAL_ERROR "vramp needs the cufile.h of CUDA 13. Run `pip install nvidia-cufile`.")
endif()

vramp_folder(compat/cufile)
add_library(vramp-cufile SHARED $<TARGET_OBJECTS:vramp_compat_cufile>)
target_link_libraries(vramp-cufile PRIVATE vramp)
set(cufile_exports "${CMAKE_CURRENT_SOURCE_DIR}/compat/cufile/cufile_exports.map")
target_link_options(vramp-cufile PRIVATE "LINKER:--version-script=${cufile_exports}" "LINKER:-z,nodelete,-z,now")
set_target_properties(vramp-cufile PROPERTIES OUTPUT_NAME cufile.so.0 SUFFIX "" LINK_DEPENDS "${cufile_exports}"
  LIBRARY_OUTPUT_DIRECTORY "${package}/lib/vramp/cufile" INSTALL_RPATH "$ORIGIN/../..")
add_dependencies(vramp-command vramp-cufile)
install(TARGETS vramp-cufile DESTINATION "${CMAKE_INSTALL_LIBDIR}/vramp/cufile")
foreach(user vramp_compat_cufile vramp_bench)
  target_include_directories(${user} SYSTEM PRIVATE "${VRAMP_CUFILE_INCLUDE_DIR}" "${VRAMP_CUDA_INCLUDE_DIR}")
endforeach()
