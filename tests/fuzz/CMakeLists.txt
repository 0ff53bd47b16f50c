file(GLOB parsers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/format/*.cpp")
add_executable(vramp-fuzzer parsers_fuzzer.cpp ${parsers}
  "${PROJECT_SOURCE_DIR}/src/protocol/protocol.cpp" "${PROJECT_SOURCE_DIR}/src/protocol/sharing.cpp"
  "${PROJECT_SOURCE_DIR}/src/base/error.cpp" "${PROJECT_SOURCE_DIR}/src/base/text.cpp"
  "${PROJECT_SOURCE_DIR}/src/base/text_file.cpp" "${PROJECT_SOURCE_DIR}/src/base/record.cpp")
target_include_directories(vramp-fuzzer PRIVATE ..)
target_link_libraries(vramp-fuzzer PRIVATE vramp_internal)
set(instrumented -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(vramp-fuzzer PRIVATE -O1 ${instrumented})
target_link_options(vramp-fuzzer PRIVATE ${instrumented})
