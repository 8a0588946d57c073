// Usage: fuzzer --target=NAME [--write-seeds=FOLDER] [LIBFUZZER_ARGUMENT...]
// libFuzzer leaves alone what starts with two dashes.

#include <cstdint>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/fuzz_target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

fp8serve::FuzzTarget* chosen_target = nullptr;  // never destroyed: libFuzzer exits from any thread

std::string FlagValue(int argc, char** argv, const std::string& flag) {
  for (int i = 1; i < argc; ++i) {
    if (std::string_view(argv[i]).starts_with(flag)) return argv[i] + flag.size();
  }
  return "";
}

void EditWithLibFuzzer(std::string& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 64);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  chosen_target = fp8serve::MakeFuzzTarget(FlagValue(*argc, *argv, "--target=")).release();
  const std::filesystem::path folder = FlagValue(*argc, *argv, "--write-seeds=");
  if (folder.empty()) return 0;
  int count = 0;
  for (const std::string& seed : chosen_target->Seeds()) {
    std::ofstream(folder / ("seed-" + std::to_string(++count)), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  fp8serve::Mutator mutator(seed, EditWithLibFuzzer);
  char* const bytes = reinterpret_cast<char*>(data);
  return chosen_target->Mutate({bytes, size}, mutator).copy(bytes, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen_target->Run({reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}
