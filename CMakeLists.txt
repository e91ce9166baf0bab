# The build for cmake-js. binding.gyp describes the same one; scripts/apple checks that they agree.
cmake_minimum_required(VERSION 3.18)
set(CMAKE_OSX_DEPLOYMENT_TARGET "13.0" CACHE STRING "The oldest macOS that the addon runs on")
project(metal_kv LANGUAGES CXX)

# Runs Node in the package's root, and gives the lines that it prints as a list.
function(node_lines result)
  execute_process(COMMAND node ${ARGN} WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
                  OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "node ${ARGN} failed: ${failed}")
  endif()
  string(REPLACE "\n" ";" lines "${output}")
  set(${result} "${lines}" PARENT_SCOPE)
endfunction()

node_lines(common_sources scripts/native-sources.js common)
add_library(metal_kv MODULE src-native/module.cc ${common_sources})
set_target_properties(metal_kv PROPERTIES PREFIX "" SUFFIX ".node" CXX_VISIBILITY_PRESET hidden)
target_include_directories(metal_kv PRIVATE src-native include ${CMAKE_JS_INC})
target_compile_definitions(metal_kv PRIVATE NAPI_VERSION=8 NAPI_CPP_EXCEPTIONS)
# Without contraction, the two backends quantize to the same codes.
target_compile_options(metal_kv PRIVATE -std=c++20 -fexceptions -ffp-contract=off)

if(APPLE)
  enable_language(OBJCXX)
  node_lines(metal_sources scripts/native-sources.js metal)
  file(GLOB shaders CONFIGURE_DEPENDS shaders/*)
  set(shader_header "${CMAKE_CURRENT_BINARY_DIR}/generated/shader-source.h")
  add_custom_command(OUTPUT "${shader_header}"
                     COMMAND node scripts/embed-shaders.js "${shader_header}"
                     WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
                     DEPENDS scripts/embed-shaders.js ${shaders} VERBATIM)
  target_sources(metal_kv PRIVATE ${metal_sources} "${shader_header}")
  target_include_directories(metal_kv PRIVATE shaders "${CMAKE_CURRENT_BINARY_DIR}/generated")
  target_compile_options(metal_kv PRIVATE $<$<COMPILE_LANGUAGE:OBJCXX>:-fobjc-arc>)
  # Without a standard of its own, CMake adds an older one to the Objective-C++ flags.
  set_target_properties(metal_kv PROPERTIES OBJCXX_STANDARD 20 OBJCXX_VISIBILITY_PRESET hidden)
  target_link_libraries(metal_kv PRIVATE
                        "-framework Foundation" "-framework Metal" "-framework CoreGraphics")
  target_link_options(metal_kv PRIVATE "LINKER:-undefined,dynamic_lookup")
else()
  find_package(Threads REQUIRED)
  target_sources(metal_kv PRIVATE src-native/no-metal.cc)
  target_link_libraries(metal_kv PRIVATE Threads::Threads)
endif()
