# Includes custom_ops/ as an application would, and links the random-geometry test to its kernels.
cmake_minimum_required(VERSION 3.22)
project(ordpool_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
add_subdirectory(../../custom_ops ordpool)

add_executable(random_geometry random_geometry.cc)
target_link_libraries(random_geometry PRIVATE ordpool_kernels -static)
