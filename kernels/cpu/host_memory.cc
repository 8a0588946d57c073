#include "kernels/cpu/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/base/config.h"
#include "absl/strings/str_cat.h"
#include "kernels/scalar_math.h"

namespace fp8serve::cpu {
namespace {

constexpr int64_t kAllocationAlignment = 256;
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr int64_t kLeastMappedBytes = int64_t{256} << 20;  // it sees no bounds in a mapping
#else
constexpr int64_t kLeastMappedBytes = int64_t{128} << 10;
#endif
constexpr int64_t kHugePageBytes = int64_t{2} << 20;
constexpr int64_t kAddressSpaceBytes = int64_t{1} << 47;

int64_t WholePages(int64_t bytes) { return RoundUp(bytes, sysconf(_SC_PAGESIZE)); }

// Starts on a huge page if it can fill one. The tail keeps small pages, so nothing is wasted.
std::byte* MapPages(int64_t bytes) {
  const int64_t length = WholePages(bytes);
  const int64_t slack = length >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped =
      mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapped);
  if (slack == 0) return start;

  const auto address = reinterpret_cast<intptr_t>(mapped);
  const int64_t lead = RoundUp(address, kHugePageBytes) - address;
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + length, slack - lead);
  madvise(start + lead, length, MADV_HUGEPAGE);  // only a hint
  return start + lead;
}

}  // namespace

void HostAllocator::Release::operator()(std::byte* data) const {
  if (bytes >= kLeastMappedBytes) {
    munmap(data, WholePages(bytes));
  } else {
    std::free(data);
  }
  allocator->used_bytes_ -= bytes;
}

absl::StatusOr<HostMemory> HostAllocator::Allocate(int64_t bytes) {
  if (bytes < 0)
    return absl::InvalidArgumentError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  std::byte* data = nullptr;
  if (bytes < kLeastMappedBytes) {
    // Unlike aligned_alloc, it takes the exact size, for a sanitizer to check.
    void* block = nullptr;
    if (posix_memalign(&block, kAllocationAlignment, Max<int64_t>(bytes, 1)) == 0) {
      data = static_cast<std::byte*>(block);
    }
  } else if (bytes < kAddressSpaceBytes) {
    data = MapPages(bytes);
  }
  if (data == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("out of memory on the CPU: cannot allocate ", bytes, " bytes"));
  }
  used_bytes_ += bytes;
  return HostMemory(data, Release{this, bytes});
}

int64_t PhysicalMemoryBytes() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

}  // namespace fp8serve::cpu
