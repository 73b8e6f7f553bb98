# Builds the CPU library and both serving plug-ins for any target, without Python. The instruction
# set is the compiler's default unless CMAKE_CXX_FLAGS names one.
cmake_minimum_required(VERSION 3.22)
project(ordpool LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS core/*.cc cpu/*.cc)
add_library(ordpool_kernels OBJECT ordpool.cc ${kernel_sources})
target_include_directories(ordpool_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ordpool_kernels PUBLIC Threads::Threads)
# As KERNEL_FLAGS in native/build/toolchain.py. -O2 overrides the -O3 of a release build.
target_compile_options(ordpool_kernels PRIVATE $<$<CONFIG:Release>:-O2> -fno-strict-aliasing)

add_library(ordpool SHARED)
target_include_directories(ordpool INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(ordpool PRIVATE ordpool_kernels)
install(TARGETS ordpool)
install(FILES ordpool.h TYPE INCLUDE)

foreach(runtime litert onnxruntime)
  file(GLOB sources CONFIGURE_DEPENDS bindings/${runtime}/*.cc)
  add_library(ordpool_${runtime} SHARED ${sources})
  target_link_libraries(ordpool_${runtime} PRIVATE ordpool_kernels)
  # Another build of the kernel, with the same symbols, may be loaded in the process.
  target_link_options(ordpool_${runtime} PRIVATE $<$<PLATFORM_ID:Linux,Android>:LINKER:-Bsymbolic>)
  install(TARGETS ordpool_${runtime})
endforeach()
