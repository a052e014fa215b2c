find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(native_tests ${sources})
target_compile_definitions(native_tests PRIVATE ORTOPS_ONLY_ISA="${ORTOPS_ONLY_ISA}")
target_link_libraries(native_tests PRIVATE kernels Threads::Threads)
set_target_properties(native_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Most of the time to compile these would go to the standard headers. One file repeats another's private names.
set_target_properties(native_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(deformable_attention.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(native_tests PRIVATE $<$<CONFIG:Release>:-O1>)
