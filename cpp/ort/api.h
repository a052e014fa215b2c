// ONNX Runtime's C API. The library does not link to the runtime: it gets this table when it is loaded.
#pragma once

#include <stdexcept>
#include <string>

// The header uses an annotation of Microsoft's that MinGW-w64 may lack.
#ifdef __MINGW32__
#include <specstrings.h>
#ifndef _Frees_ptr_opt_
#define _Frees_ptr_opt_
#endif
#endif

#include "onnxruntime_c_api.h"

namespace ortops::ort {

// That of ONNX Runtime 1.24, the oldest that is supported.
inline constexpr int kApiVersion = 24;

// Takes over a status. Throws if it is an error.
inline void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

// Takes over a status, for calls whose failure is an answer.
inline bool succeeded(const OrtApi& api, OrtStatus* status) {
  if (status != nullptr) api.ReleaseStatus(status);
  return status == nullptr;
}

// No exception may cross the C boundary.
template <class Body>
OrtStatus* guarded(const OrtApi& api, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, error.what());
  }
}

}  // namespace ortops::ort
