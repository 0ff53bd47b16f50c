# Leads find_package(vramp) from a Python environment's prefix to the package inside it.
file(GLOB vramp_configs
  "${CMAKE_CURRENT_LIST_DIR}/../../../lib*/python3*/*-packages/vramp/lib/cmake/vramp/vrampConfig.cmake")
if(vramp_configs)
  list(GET vramp_configs 0 vramp_config)
  include("${vramp_config}")
else()
  set(vramp_FOUND FALSE)
  set(vramp_NOT_FOUND_MESSAGE "Add the folder of the Python package vramp to CMAKE_PREFIX_PATH.")
endif()
