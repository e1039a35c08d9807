set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)

file(GLOB test_files CONFIGURE_DEPENDS *_test.c)
foreach(file ${test_files})
  cmake_path(GET file STEM name)
  add_executable(${name} ${file})
  target_link_libraries(${name} PRIVATE torchtpu_objects)
  target_compile_definitions(${name} PRIVATE
    CPU_PLUGIN_PATH="${TORCHTPU_CPU_PLUGIN_FOLDER}/xla_cpu_pjrt.so"
    STRICT_PLUGIN_PATH="${TORCHTPU_OUTPUT}/libstrict_plugin.so")
  add_test(NAME ${name} COMMAND ${name})
endforeach()
