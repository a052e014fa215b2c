# Sets HIGHWAY_INCLUDE_DIR and ONNXRUNTIME_INCLUDE_DIR: to what the user names (as a CMake or an environment variable),
# else to what the system has, else to pinned packages that are fetched once into the build folder.

function(highway_is_recent result folder)
  file(STRINGS "${folder}/hwy/base.h" minor REGEX "^#define HWY_MINOR ([4-9]|[1-9][0-9])")
  if(NOT minor)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(onnxruntime_is_recent result folder)
  file(STRINGS "${folder}/onnxruntime_c_api.h" version REGEX "^#define ORT_API_VERSION (2[4-9]|[3-9][0-9])")
  if(NOT version)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(find_headers name variable header)
  set(fetched "${CMAKE_BINARY_DIR}/headers/${name}")
  set(search ${variable} ${header} HINTS ENV ${variable} "${fetched}" PATH_SUFFIXES ${ARGN}
             VALIDATOR ${name}_is_recent NO_CMAKE_FIND_ROOT_PATH)
  # What an earlier build found may be too old by now, and `find_path` checks nothing that is set.
  if(EXISTS "${${variable}}/${header}")
    set(is_recent TRUE)
    cmake_language(CALL ${name}_is_recent is_recent "${${variable}}")
    if(NOT is_recent)
      message(STATUS "The ${name} headers in ${${variable}} are too old")
      unset(${variable} CACHE)
    endif()
  endif()
  find_path(${search})
  if(NOT ${variable})
    file(REMOVE_RECURSE "${fetched}")
    message(STATUS "Fetching the ${name} headers from conda-forge")
    execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_headers.py" ${name} "${fetched}")
    find_path(${search})
  endif()
  if(NOT ${variable})
    message(FATAL_ERROR "Could not find or fetch ${header}. To build offline, set ${variable} to the folder that holds it.")
  endif()
endfunction()

find_headers(highway HIGHWAY_INCLUDE_DIR hwy/highway.h include)
find_headers(onnxruntime ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h include onnxruntime onnxruntime/core/session)
