#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/metrics/http_endpoint.h"
#include "server/models/model_registry.h"
#include "server/rpc/shared_memory.h"
#include "server/server_limits.h"
#include "server/transport/rpc_server.h"

namespace fp8serve {

struct ServerOptions {
  ListenOptions listen;         // its host may also be a name
  int64_t metrics_port = 8002;  // 0: any that is free; -1: none
  Limits limits;
  StateOptions state;
  bool allow_model_control = false;
  bool allow_client_shm = false;
};

// The models, the gRPC services and the metrics port, put together.
class Server {
 public:
  // Returns once it listens: live, but not ready until registry().Start has loaded the models.
  static absl::StatusOr<std::unique_ptr<Server>> Listen(const ServerOptions& options,
                                                        ModelCatalog catalog,
                                                        ModelRegistry::Loader loader = Model::Load);

  ModelRegistry& registry() { return registry_; }

  // HOST:PORT. The second is empty if there is no metrics port.
  std::string grpc_address() const;
  std::string metrics_address() const;

  // Refuses new requests, and waits until those it accepted have their replies. False if `timeout`
  // passed first; the destructor cancels what is left.
  bool Drain(Duration timeout);

 private:
  Server(const ServerOptions& options, ModelCatalog catalog, ModelRegistry::Loader loader);

  std::string host_;
  ModelRegistry registry_;
  SharedMemory shared_memory_;
  // Last, so that they stop first.
  std::unique_ptr<RpcServer> rpc_;
  std::unique_ptr<HttpEndpoint> http_;
};

}  // namespace fp8serve
