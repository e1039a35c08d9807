cmake_minimum_required(VERSION 3.25)
project(torchtpu LANGUAGES C CXX)

option(TORCHTPU_BRIDGE "Build the PyTorch bridge" ON)
option(TORCHTPU_TESTS "Build the core's tests and the strict test plugin" OFF)
option(TORCHTPU_WERROR "Treat warnings as errors" OFF)
option(TORCHTPU_IN_PLACE "Put the libraries into python/torch_tpu, for development" OFF)
set(TORCHTPU_SANITIZE "" CACHE STRING "Sanitizers for the core, such as address,undefined")
set(TORCHTPU_PJRT_INCLUDE "" CACHE PATH "The folder of pjrt_c_api.h, if not that of xla-cpu-pjrt")

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra $<$<BOOL:${TORCHTPU_WERROR}>:-Werror>)
if(TORCHTPU_SANITIZE)
  add_compile_options(-fsanitize=${TORCHTPU_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TORCHTPU_SANITIZE})
endif()
if(TORCHTPU_IN_PLACE)
  set(TORCHTPU_OUTPUT ${PROJECT_SOURCE_DIR}/python/torch_tpu)
else()
  set(TORCHTPU_OUTPUT ${PROJECT_BINARY_DIR})
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

add_subdirectory(core)
if(TORCHTPU_BRIDGE)
  add_subdirectory(bridge)

  # Under another PyTorch than the one named in this file, the package rebuilds the bridge from source.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.metadata import version; print(version('torch').partition('+')[0])"
    OUTPUT_FILE ${TORCHTPU_OUTPUT}/_C.torch-version COMMAND_ERROR_IS_FATAL ANY)
  install(FILES ${TORCHTPU_OUTPUT}/_C.torch-version DESTINATION torch_tpu)
  install(DIRECTORY docs/ DESTINATION torchtpu/manual FILES_MATCHING PATTERN *.md)
  install(DIRECTORY bridge include DESTINATION torch_tpu/src FILES_MATCHING PATTERN *.cpp PATTERN *.h)
endif()
if(TORCHTPU_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
  add_subdirectory(tests/fuzz)
endif()
