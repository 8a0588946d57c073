#pragma once

#include <map>
#include <memory>
#include <string>

#include "tests/cuda_emulator/runtime/machine.h"

namespace fp8serve::emulator {

// The live objects behind one kind of opaque handle.
template <class T>
class Handles {
 public:
  static T* Create() {
    auto object = std::make_unique<T>();
    T* handle = object.get();
    Live()[handle] = std::move(object);
    return handle;
  }

  static bool Contains(T* handle) { return Live().contains(handle); }

  // Calls `body(T&)` if the handle is valid.
  template <class Body>
  static cudaError_t With(T* handle, const Body& body) {
    if (Contains(handle)) return body(*handle);
    return Refuse(cudaErrorInvalidResourceHandle, std::string(T::kName) + " does not exist");
  }

  static cudaError_t Destroy(T* handle) {
    return With(handle, [&](T& /*object*/) {
      Live().erase(handle);
      return cudaSuccess;
    });
  }

 private:
  static std::map<T*, std::unique_ptr<T>>& Live() {
    static auto* const live = new std::map<T*, std::unique_ptr<T>>;
    return *live;
  }
};

}  // namespace fp8serve::emulator
