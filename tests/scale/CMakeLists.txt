add_executable(scale scale.c)
target_compile_definitions(scale PRIVATE _GNU_SOURCE)
target_link_libraries(scale PRIVATE stagewire Threads::Threads)
