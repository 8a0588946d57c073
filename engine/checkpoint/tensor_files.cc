#include "engine/checkpoint/tensor_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

#include "absl/strings/str_cat.h"
#include "engine/checkpoint/safetensors.h"
#include "kernels/status_macros.h"

namespace fp8serve {
namespace {

// On failure, errno says why.
bool WriteAndSync(int descriptor, std::span<const std::string_view> pieces) {
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      const ssize_t written = write(descriptor, piece.data(), piece.size());
      if (written < 0 && errno != EINTR) return false;
      piece.remove_prefix(std::max<ssize_t>(written, 0));
    }
  }
  return fsync(descriptor) == 0;
}

absl::Status ReplaceFile(const std::filesystem::path& path,
                         std::span<const std::string_view> pieces) {
  const std::string failure = "cannot write " + path.string();
  std::error_code error;
  std::filesystem::path target = path;
  if (std::filesystem::exists(path, error)) {
    target = std::filesystem::canonical(path, error);
    if (!std::filesystem::is_regular_file(target, error)) {
      return absl::InvalidArgumentError(failure + ": not a regular file");
    }
  }
  const std::string partial = absl::StrCat(target.string(), ".partial-", std::random_device()());
  const int descriptor = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, failure);
  absl::Status status;
  if (!WriteAndSync(descriptor, pieces)) status = absl::ErrnoToStatus(errno, failure);
  if (close(descriptor) != 0) status.Update(absl::ErrnoToStatus(errno, failure));
  if (status.ok() && rename(partial.c_str(), target.c_str()) != 0) {
    status = absl::ErrnoToStatus(errno, failure);
  }
  if (!status.ok()) unlink(partial.c_str());
  return status;
}

}  // namespace

absl::StatusOr<std::vector<HostTensor>> ReadTensorFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const auto file, OpenFileSource(path));
  ASSIGN_OR_RETURN(const std::vector<StoredTensor> stored, ParseSafetensors(file));
  std::vector<HostTensor> tensors;
  for (const StoredTensor& tensor : stored) {
    ASSIGN_OR_RETURN(std::string bytes, file->ReadString(tensor.offset, tensor.bytes));
    tensors.push_back(
        {tensor.name, std::string(tensor.type->code), tensor.shape, std::move(bytes)});
  }
  return tensors;
}

absl::Status WriteTensorFile(const std::filesystem::path& path,
                             std::span<const HostTensor> tensors) {
  std::vector<const HostTensor*> ordered;
  for (const HostTensor& tensor : tensors) ordered.push_back(&tensor);
  // Widest first, which aligns each to its element size for readers that map the file.
  const auto bits = [](const HostTensor* tensor) {
    const FileDType* type = FindFileDType(tensor->dtype);
    return type != nullptr ? type->bits : 0;
  };
  std::stable_sort(ordered.begin(), ordered.end(),
                   [&](const HostTensor* a, const HostTensor* b) { return bits(a) > bits(b); });

  ASSIGN_OR_RETURN(const std::string header, SafetensorsHeader(ordered));
  std::vector<std::string_view> pieces = {header};
  for (const HostTensor* tensor : ordered) pieces.emplace_back(tensor->bytes);
  return ReplaceFile(path, pieces);
}

}  // namespace fp8serve
