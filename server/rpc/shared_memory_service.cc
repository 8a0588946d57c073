#include "proto/inference.pb.h"
#include "server/rpc/services.h"

namespace fp8serve {

void AddSharedMemoryRoutes(SharedMemory& shared_memory, Routes& routes) {
  routes.push_back(MakeRoute<inference::SystemSharedMemoryRegisterRequest,
                             inference::SystemSharedMemoryRegisterResponse>(
      KServePath("SystemSharedMemoryRegister"), Access::kInference,
      [&](const auto& request, auto&) {
        return shared_memory.Register(
            {request.name(), request.key(), request.offset(), request.byte_size()});
      }));
  routes.push_back(MakeRoute<inference::SystemSharedMemoryUnregisterRequest,
                             inference::SystemSharedMemoryUnregisterResponse>(
      KServePath("SystemSharedMemoryUnregister"), Access::kInference,
      [&](const auto& request, auto&) { return shared_memory.Unregister(request.name()); }));
  routes.push_back(MakeRoute<inference::SystemSharedMemoryStatusRequest,
                             inference::SystemSharedMemoryStatusResponse>(
      KServePath("SystemSharedMemoryStatus"), Access::kInference,
      [&](const auto& request, auto& response) -> absl::Status {
        ASSIGN_OR_RETURN(const std::vector<RegionInfo> regions, shared_memory.List(request.name()));
        for (const RegionInfo& info : regions) {
          auto& region = (*response.mutable_regions())[info.name];
          region.set_name(info.name);
          region.set_key(info.key);
          region.set_offset(info.offset);
          region.set_byte_size(info.bytes);
        }
        return absl::OkStatus();
      }));
  // No CUDA region can be registered, but perf_analyzer clears them along with the others.
  routes.push_back(MakeRoute<inference::CudaSharedMemoryUnregisterRequest,
                             inference::CudaSharedMemoryUnregisterResponse>(
      KServePath("CudaSharedMemoryUnregister"), Access::kInference,
      [](const auto&, auto&) { return absl::OkStatus(); }));
}

}  // namespace fp8serve
