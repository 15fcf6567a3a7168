# Inside the main build this only tells the linter how to compile the targets; ./run builds them.
cmake_minimum_required(VERSION 3.20)
project(fuzz C CXX)
set(CMAKE_CXX_STANDARD 20)
get_filename_component(root ../.. ABSOLUTE)
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
include_directories(${root}/backend ${root}/c_api)

if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
    add_library(fuzz_sources OBJECT frames.c frames_seeds.c handshake.c seeds.c value.c)
    return()
endif()

# Named as the driver is, so that dlopen() finds it loaded. It is not what is being tested.
add_library(sim_cuda SHARED ../c/sim_cuda/driver.cc ../c/sim_cuda/memory.cc ../c/sim_cuda/streams.cc
            ../soak/gpu.cc)
set_target_properties(sim_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD ON)

add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -gline-tables-only -gdwarf-4)
add_link_options(-fsanitize=fuzzer,address,undefined)
file(GLOB sources CONFIGURE_DEPENDS ${root}/c_api/*.c ${root}/backend/*/*.c)
add_library(library STATIC ${sources})
target_compile_options(library PRIVATE -fsanitize=fuzzer-no-link)

foreach(target frames handshake value)
    add_executable(${target} ${target}.c seeds.c)
    target_link_libraries(${target} PRIVATE library)
endforeach()
target_sources(frames PRIVATE frames_seeds.c)
target_link_libraries(frames PRIVATE sim_cuda)
target_link_options(frames PRIVATE LINKER:--wrap=sw_dispatch)
