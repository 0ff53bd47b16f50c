cmake_minimum_required(VERSION 3.20)
project(pipeline CXX)

find_package(vramp REQUIRED)
add_executable(pipeline pipeline.cpp)
target_link_libraries(pipeline PRIVATE vramp::vramp)
