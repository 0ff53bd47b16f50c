cmake_minimum_required(VERSION 3.22)
project(attach LANGUAGES CXX)

find_package(vramp 0.1 REQUIRED)
add_executable(attach attach.cpp)
target_link_libraries(attach PRIVATE vramp::vramp)
