include(CMakePackageConfigHelpers)

set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/vramp")
install(TARGETS vramp EXPORT vramp)
install(TARGETS vramp-command)
install(TARGETS vramp-keeper DESTINATION "${CMAKE_INSTALL_LIBDIR}/vramp")
install(DIRECTORY include/vramp TYPE INCLUDE)
install(EXPORT vramp NAMESPACE vramp:: FILE vrampConfig.cmake DESTINATION "${config_folder}")
write_basic_package_version_file(vrampConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/vrampConfigVersion.cmake" DESTINATION "${config_folder}")

# A wheel's data goes under the environment's prefix, where shells and systemd look.
set(share "${CMAKE_INSTALL_DATADIR}")
if(SKBUILD)
  set(share "${SKBUILD_DATA_DIR}/share")
endif()
install(FILES src/cli/completions/bash.sh DESTINATION "${share}/bash-completion/completions" RENAME vramp)
install(FILES src/cli/completions/fish.sh DESTINATION "${share}/fish/vendor_completions.d" RENAME vramp.fish)
install(FILES src/cli/completions/zsh.sh DESTINATION "${share}/zsh/site-functions" RENAME _vramp)
install(FILES packaging/vramp-keeper.service DESTINATION "${share}/systemd/user")
install(FILES LICENSE NOTICE TYPE DOC)

if(SKBUILD)
  install(TARGETS _core DESTINATION .)
  # CMake looks under the prefix of each folder on PATH, so an active environment is enough.
  set(signpost "${share}/cmake/vramp")
  install(FILES cmake/WheelSignpost.cmake DESTINATION "${signpost}" RENAME vrampConfig.cmake)
  install(FILES "${PROJECT_BINARY_DIR}/vrampConfigVersion.cmake" DESTINATION "${signpost}")
endif()
