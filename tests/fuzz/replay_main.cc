// Usage: fuzz_replay TARGET
// Keeps a target working where there is no libFuzzer: the product must accept each seed, and of a
// fixed series of mutants accept some and refuse some.

#include <cstdio>

#include "tests/fuzz/fuzz_target.h"

int main(int argc, char** argv) {
  using fp8serve::Require;
  constexpr int kMutants = 200;
  const auto target = fp8serve::MakeFuzzTarget(argc == 2 ? argv[1] : "");
  const std::vector<std::string> seeds = target->Seeds();
  for (size_t i = 0; i < seeds.size(); ++i) {
    const absl::Status verdict = target->Run(seeds[i]);
    Require(verdict.ok(), "seed " + std::to_string(i + 1) + " is accepted: " + verdict.ToString());
  }

  fp8serve::Mutator mutator(1, [&](std::string& bytes) {
    if (!bytes.empty()) mutator.Pick(bytes) ^= 1 << mutator.Below(8);
  });
  int accepted = 0;
  for (int i = 0; i < kMutants; ++i) {
    accepted += target->Run(target->Mutate(mutator.Pick(seeds), mutator)).ok() ? 1 : 0;
  }
  std::printf("%zu seeds; %d of %d mutants were accepted\n", seeds.size(), accepted, kMutants);
  Require(accepted > 0 && accepted < kMutants, "some mutants are accepted, and some refused");
  return 0;
}
