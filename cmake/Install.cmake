include(CMakePackageConfigHelpers)

set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/vramp")
install(TARGETS vramp EXPORT vramp)
install(TARGETS vramp-command)
install(TARGETS vramp-keeper DESTINATION "${CMAKE_INSTALL_LIBDIR}/vramp")
install(FILES packaging/vramp-keeper.service DESTINATION "${CMAKE_INSTALL_DATADIR}/systemd/user")
install(DIRECTORY include/vramp TYPE INCLUDE)
install(EXPORT vramp NAMESPACE vramp:: FILE vrampConfig.cmake DESTINATION "${config_folder}")
write_basic_package_version_file(vrampConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/vrampConfigVersion.cmake" DESTINATION "${config_folder}")

if(SKBUILD)
  install(TARGETS _core DESTINATION .)
  # CMake looks under the prefix of each folder on PATH, so an active environment is enough.
  set(signpost "${SKBUILD_DATA_DIR}/share/cmake/vramp")
  install(FILES cmake/WheelSignpost.cmake DESTINATION "${signpost}" RENAME vrampConfig.cmake)
  install(FILES "${PROJECT_BINARY_DIR}/vrampConfigVersion.cmake" DESTINATION "${signpost}")
endif()
