set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)

add_library(tracing_plugin SHARED tracing_plugin.c)
# It has a private copy of the core, for reading and writing the compiler's options.
add_library(strict_plugin SHARED strict_plugin.c strict_chip.c strict_slice.c)
target_link_libraries(strict_plugin PRIVATE torchtpu_objects)
target_link_options(strict_plugin PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/strict_plugin.exports)

foreach(plugin strict_plugin tracing_plugin)
  target_compile_definitions(${plugin} PRIVATE _DEFAULT_SOURCE)
  target_compile_options(${plugin} PRIVATE -Wshadow -Wno-missing-field-initializers)
  target_include_directories(${plugin}
    PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/core)
  target_include_directories(${plugin} SYSTEM PRIVATE ${TORCHTPU_CPU_PLUGIN_FOLDER}/include)
  target_link_libraries(${plugin} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${plugin} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TORCHTPU_OUTPUT})
endforeach()

add_library(false_libtpu SHARED false_libtpu.c)

# Users build it with plain cc. Here it meets our warnings and the linter.
add_executable(run_exported ${PROJECT_SOURCE_DIR}/examples/run_exported.c)
target_link_libraries(run_exported PRIVATE torchtpu)

# The benchmarks build these when they need them. This tells the linter their flags.
add_library(bench_helpers OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/peer/adapter.c
                                                  ${PROJECT_SOURCE_DIR}/bench/idle_core.c)
target_link_libraries(bench_helpers PRIVATE torchtpu_objects)

# Empty without libtpu, and the test that needs it is then skipped.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('libtpu').submodule_search_locations[0] + '/libtpu.so')"
  OUTPUT_VARIABLE libtpu_path OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)

file(GLOB test_files CONFIGURE_DEPENDS *_test.c)
foreach(file ${test_files})
  cmake_path(GET file STEM name)
  add_executable(${name} ${file})
  # Linking the strict plugin gives a test its controls.
  target_link_libraries(${name} PRIVATE torchtpu_objects strict_plugin)
  add_dependencies(${name} false_libtpu torchtpu)
  target_compile_definitions(${name} PRIVATE
    CPU_PLUGIN_PATH="${TORCHTPU_CPU_PLUGIN_FOLDER}/xla_cpu_pjrt.so"
    STRICT_PLUGIN_PATH="${TORCHTPU_OUTPUT}/libstrict_plugin.so"
    FALSE_LIBTPU_PATH="${CMAKE_CURRENT_BINARY_DIR}/libfalse_libtpu.so"
    OTHER_LIBRARY_PATH="${TORCHTPU_OUTPUT}/libtorchtpu.so"
    MODEL_PATH="${PROJECT_SOURCE_DIR}/tests/data/version1.ttm"
    LIBTPU_PATH="${libtpu_path}")
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300
    ENVIRONMENT "STRICT_PLUGIN_INNER=${TORCHTPU_CPU_PLUGIN_FOLDER}/xla_cpu_pjrt.so")
endforeach()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS failing_calls.h)
file(STRINGS failing_calls.h failing_calls REGEX "^FAILING")
list(TRANSFORM failing_calls REPLACE "^[A-Z_]+\\(([a-z]+),.*" "LINKER:--wrap=\\1")
target_link_options(faults_test PRIVATE ${failing_calls})
