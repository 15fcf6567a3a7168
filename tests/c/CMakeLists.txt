find_package(GTest REQUIRED)
include(GoogleTest)
set(CMAKE_CXX_STANDARD 20)
# These sources are slow to optimise, and their speed does not matter.
add_compile_options(-O0)

# Named as the real libraries are. The tests link to them, so dlopen() finds them loaded.
add_library(sim_cuda SHARED sim_cuda/driver.cc sim_cuda/memory.cc sim_cuda/streams.cc)
set_target_properties(sim_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(sim_cuda PUBLIC ${PROJECT_SOURCE_DIR}/backend ${PROJECT_SOURCE_DIR}/c_api)
add_library(sim_nccl SHARED sim_cuda/nccl.cc)
set_target_properties(sim_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_link_libraries(sim_nccl PUBLIC sim_cuda)

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
add_executable(c_tests job.cc ${tests})
target_link_libraries(c_tests PRIVATE stagewire sim_nccl GTest::gtest_main)
gtest_discover_tests(c_tests NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 180)

find_path(CUDA_HEADERS cuda.h PATHS /usr/local/cuda/include ENV CUDA_HOME PATH_SUFFIXES include)
add_library(driver_abi OBJECT driver_abi.cc)
target_link_libraries(driver_abi PRIVATE sim_cuda)
if(CUDA_HEADERS)
    target_include_directories(driver_abi SYSTEM PRIVATE ${CUDA_HEADERS})
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/docs/examples examples)
