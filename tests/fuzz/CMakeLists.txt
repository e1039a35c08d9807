set(CMAKE_C_STANDARD 11)

# Without libFuzzer they are only compiled, so that the compiler's warnings and the linter see them.
file(GLOB fuzzer_files CONFIGURE_DEPENDS *_fuzzer.c)
foreach(file ${fuzzer_files})
  cmake_path(GET file STEM name)
  if(TORCHTPU_SANITIZE MATCHES fuzzer)
    add_executable(${name} ${file})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT ${file})
  endif()
  target_link_libraries(${name} PRIVATE torchtpu_objects)
endforeach()
