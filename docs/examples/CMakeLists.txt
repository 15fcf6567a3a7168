cmake_minimum_required(VERSION 3.20)
project(ping_pong C)

find_package(stagewire REQUIRED)
add_executable(ping_pong ping_pong.c)
target_link_libraries(ping_pong PRIVATE stagewire::stagewire)
