# Windows x64, with clang and the headers and libraries of Debian's MinGW-w64.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
find_program(CMAKE_CXX_COMPILER NAMES clang++-19 clang++ REQUIRED)
set(CMAKE_CXX_COMPILER_TARGET x86_64-w64-mingw32)

# Debian has two variants, and clang would pick the one without std::mutex.
execute_process(COMMAND x86_64-w64-mingw32-g++-posix -print-file-name= OUTPUT_VARIABLE gcc OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
# Its libstdc++ was compiled with emulated thread-local storage.
set(CMAKE_CXX_FLAGS_INIT "-femulated-tls -nostdinc++ -isystem ${gcc}include/c++ -isystem ${gcc}include/c++/x86_64-w64-mingw32")
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-fuse-ld=lld -pthread -L${gcc}")
endforeach()
