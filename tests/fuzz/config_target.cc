// Every JSON file of a model's folder, on into a load and a run.

#include "tests/fuzz/fuzz_target.h"
#include "tests/fuzz/model_folders.h"

namespace fp8serve {
namespace {

constexpr char kAllOptions[] = R"({
  "dtype": "bf16", "linear_dtype": "fp8_e5m2", "weight_granularity": "block",
  "dtype_rules": [{"pattern": ".*(fc1|q_proj).*", "dtype": "fp16"}],
  "keep_in_fp32_modules": ["norm", "layer_norm_weight"], "fast_accum": true, "deterministic": true,
  "scaling": {"recipe": "delayed", "amax_history_len": 4, "amax_compute_algo": "most_recent",
              "margin": 1, "guard": true, "on_saturation": "count"}})";

class ConfigTarget final : public FuzzTarget {
 public:
  ConfigTarget() {
    for (auto [name, seed] : folders_.fixtures()) {
      std::erase_if(seed.files, [](const auto& file) { return !file.first.ends_with(".json"); });
      Add(seed);
      if (name == "llama" || name == "mlp_torch") Add({name, {{"fp8serve.json", kAllOptions}}});
    }
    Add({"bert", {{"fp8serve.json", R"({"weight_granularity": "channel", "dtype": "keep",
                                        "scaling": {"recipe": "per_token"}})"}}});
  }

  std::vector<std::string> Seeds() const override { return seeds_; }

  std::string Mutate(std::string bytes, Mutator& mutator) const override {
    FolderInput input = FolderInput::Parse(bytes);
    if (input.files.empty()) return mutator.Pick(seeds_);
    auto& [name, text] = mutator.Pick(input.files);
    if (mutator.OneIn(30)) {
      const auto& [other, versions] = mutator.Pick(texts_);
      input.files[other] = mutator.OneIn(3) ? "" : mutator.Pick(versions);
    } else if (mutator.OneIn(8) || !texts_.contains(name)) {
      mutator.EditBytes(text);
    } else {
      mutator.EditJson(text, ParseJson(mutator.Pick(texts_.at(name)), name).value());
    }
    return input.Bytes();
  }

  absl::Status Run(std::string_view input) override {
    return CheckedVerdict(folders_.LoadAndRun(FolderInput::Parse(input)));
  }

 private:
  void Add(const FolderInput& seed) {
    seeds_.push_back(seed.Bytes());
    for (const auto& [name, text] : seed.files) texts_[name].push_back(text);
  }

  ModelFolders folders_;
  std::vector<std::string> seeds_;
  std::map<std::string, std::vector<std::string>> texts_;  // the seeds', by file name
};

}  // namespace

std::unique_ptr<FuzzTarget> MakeConfigTarget() { return std::make_unique<ConfigTarget>(); }

}  // namespace fp8serve
