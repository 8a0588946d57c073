#pragma once

// POSIX shared memory that clients register for their tensors. It is read and written through its
// file and never mapped, so an owner who shrinks it causes an error and not SIGBUS.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace fp8serve {

struct RegionInfo {
  std::string name;
  std::string key;
  uint64_t offset = 0;  // in the shared memory object
  uint64_t bytes = 0;
};

// Where a client says that a tensor is. Unchecked.
struct RegionPlace {
  std::string region;
  uint64_t offset = 0;  // in the region
  uint64_t bytes = 0;
};

struct OpenRegion;

// A checked range of a region. Once Unregister has returned, nothing is written to it.
class RegionRange {
 public:
  RegionRange(std::shared_ptr<const OpenRegion> region, int64_t start, int64_t bytes)
      : region_(std::move(region)), start_(start), bytes_(bytes) {}

  int64_t bytes() const { return bytes_; }

  RegionRange First(int64_t bytes) const { return {region_, start_, bytes}; }
  // Also if two regions are views of one object.
  bool Overlaps(const RegionRange& other) const;

  absl::StatusOr<std::string> Read() const;
  // To the start of the range, which must have room.
  absl::Status Write(std::string_view data) const;

 private:
  std::shared_ptr<const OpenRegion> region_;
  int64_t start_;  // in the shared memory object
  int64_t bytes_;
};

// Thread-safe. If not enabled, it answers UNIMPLEMENTED.
class SharedMemory {
 public:
  explicit SharedMemory(bool enabled) : enabled_(enabled) {}

  bool enabled() const { return enabled_; }

  absl::Status Register(const RegionInfo& info);
  // For these two, an empty name means all.
  absl::Status Unregister(const std::string& name);
  absl::StatusOr<std::vector<RegionInfo>> List(const std::string& name) const;

  absl::StatusOr<RegionRange> Find(const RegionPlace& place) const;

 private:
  absl::Status CheckEnabled() const;

  const bool enabled_;
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const OpenRegion>> regions_;
};

}  // namespace fp8serve
