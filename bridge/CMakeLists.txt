# find_package(Torch) would bring its own flags and look for CUDA; the folder is all we need.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_C MODULE WITH_SOABI ${sources})
target_include_directories(_C SYSTEM PRIVATE ${torch_folder}/include)
set_source_files_properties(profiler.cpp PROPERTIES
  COMPILE_OPTIONS "-isystem;${torch_folder}/include/kineto")
target_link_directories(_C PRIVATE ${torch_folder}/lib)
target_link_libraries(_C PRIVATE torchtpu c10 torch_cpu torch_python)
# PyTorch's libraries need no path: importing torch has loaded them.
set_target_properties(_C PROPERTIES
  CXX_STANDARD 20
  CXX_STANDARD_REQUIRED ON
  CXX_EXTENSIONS OFF
  CXX_SCAN_FOR_MODULES OFF
  LIBRARY_OUTPUT_DIRECTORY ${TORCHTPU_OUTPUT}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN)
install(TARGETS _C LIBRARY DESTINATION torch_tpu)

add_library(device_names MODULE device_names.c ${PROJECT_SOURCE_DIR}/core/base/imports.c)
target_include_directories(device_names PRIVATE ${PROJECT_SOURCE_DIR}/core ${PROJECT_SOURCE_DIR}/include)
target_compile_options(device_names PRIVATE -fexceptions) # PyTorch's errors pass through it
set_target_properties(device_names PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TORCHTPU_OUTPUT})
install(TARGETS device_names LIBRARY DESTINATION torch_tpu)
