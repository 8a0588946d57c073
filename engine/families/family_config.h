#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "engine/checkpoint/config.h"
#include "engine/families/family.h"

namespace fp8serve {

// A config.json as one family sees it: see Family::defaults and Family::constants.
class FamilyConfig {
 public:
  FamilyConfig(const Family& family, const Config& file)
      : constants_(*Config::Parse(family.constants, family.model_type)) {
    const Config defaults = *Config::Parse(family.defaults, family.model_type);
    keys_ = defaults.Keys();
    file_ = (family.config_section.empty() ? file : file.Section(family.config_section))
                .WithDefaults(defaults);
  }

  // For the keys that all families read, and for errors.
  const Config& file() const { return file_; }

  bool Reads(std::string_view key) const {
    return std::find(keys_.begin(), keys_.end(), key) != keys_.end();
  }

  // Where to read `key`: an empty object if it means nothing to this family.
  const Config& For(std::string_view key) const {
    return Reads(key) && !constants_.Has(key) ? file_ : constants_;
  }

  bool Has(std::string_view key) const { return For(key).Has(key); }
  bool Flag(std::string_view key, bool fallback) const { return For(key).Flag(key, fallback); }
  int64_t Integer(std::string_view key, std::optional<int64_t> fallback, int64_t least,
                  int64_t most) const {
    return For(key).Integer(key, fallback, least, most);
  }
  double Number(std::string_view key, std::optional<double> fallback, double least,
                double most) const {
    return For(key).Number(key, fallback, least, most);
  }

 private:
  Config constants_;
  Config file_;
  std::vector<std::string> keys_;
};

}  // namespace fp8serve
