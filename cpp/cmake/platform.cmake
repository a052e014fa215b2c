# What differs among the compilers and linkers of Linux, Windows and macOS.

if(WIN32)
  # MSVC has no attribute that gives one function an instruction set, and MinGW's g++ misaligns spilled AVX registers.
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR MSVC)
    message(FATAL_ERROR "On Windows, ortops needs clang++ (not clang-cl), and found ${CMAKE_CXX_COMPILER}. Set CXX.")
  endif()
  set(CMAKE_SHARED_LIBRARY_PREFIX_CXX "")
  # The C++ runtime is linked in, so that no further DLL has to be found.
  if(MINGW)
    add_link_options(-static)
  else()
    set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
    add_compile_definitions(_CRT_SECURE_NO_WARNINGS)
    # Microsoft's runtime lacks what __builtin_cpu_supports reads.
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} --rtlib=compiler-rt -print-libgcc-file-name
                    OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE)
    cmake_path(SET builtins NORMALIZE "${builtins}")
    link_libraries("${builtins}")
  endif()
endif()

# Hidden visibility leaves the standard library's templates exported. A DLL exports only what is marked.
function(export_the_entry_point_only library)
  if(APPLE)
    target_link_options(${library} PRIVATE LINKER:-exported_symbol,_RegisterCustomOps)
  elseif(NOT WIN32)
    target_link_options(${library} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cpp/ort/exports.map)
  endif()
endfunction()
