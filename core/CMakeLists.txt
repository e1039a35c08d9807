set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)

# The tests need the plugin itself, and the core only its header.
if(TORCHTPU_TESTS OR NOT TORCHTPU_PJRT_INCLUDE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('xla_plugins.xla_cpu_pjrt').submodule_search_locations[0])"
    OUTPUT_VARIABLE cpu_plugin_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(TORCHTPU_CPU_PLUGIN_FOLDER ${cpu_plugin_folder} PARENT_SCOPE)
endif()
if(NOT TORCHTPU_PJRT_INCLUDE)
  set(TORCHTPU_PJRT_INCLUDE ${cpu_plugin_folder}/include)
elseif(NOT EXISTS ${TORCHTPU_PJRT_INCLUDE}/pjrt_c_api.h)
  message(FATAL_ERROR "TORCHTPU_PJRT_INCLUDE is ${TORCHTPU_PJRT_INCLUDE}, which has no pjrt_c_api.h")
endif()

# Each file in ops/rules is a family of rules, and families.h lists them.
file(GLOB rule_files CONFIGURE_DEPENDS ops/rules/*.c)
set(families "")
foreach(file ${rule_files})
  cmake_path(GET file STEM family)
  string(APPEND families " X(${family}_rules)")
endforeach()
file(CONFIGURE OUTPUT families.h CONTENT "#define RULE_FAMILIES(X)${families}\n")

find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(torchtpu_objects OBJECT ${sources})
target_compile_definitions(torchtpu_objects PUBLIC _DEFAULT_SOURCE)
# Rule tables leave out the fields that they do not use.
target_compile_options(torchtpu_objects PUBLIC -Wshadow -Wno-missing-field-initializers)
target_include_directories(torchtpu_objects
  PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR}
  PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(torchtpu_objects SYSTEM PUBLIC ${TORCHTPU_PJRT_INCLUDE})
target_link_libraries(torchtpu_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

add_library(torchtpu SHARED)
target_link_libraries(torchtpu PRIVATE torchtpu_objects)
target_link_options(torchtpu PRIVATE LINKER:--no-undefined)
target_include_directories(torchtpu PUBLIC ${PROJECT_SOURCE_DIR}/include)
set_target_properties(torchtpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TORCHTPU_OUTPUT})
install(TARGETS torchtpu LIBRARY DESTINATION torch_tpu)
