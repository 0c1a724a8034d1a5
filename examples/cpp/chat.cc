// Streams an answer from Tokenwire.
//
//   cmake -B build && cmake --build build
//   build/chat localhost:50051 "Why is the sky blue?"

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <iostream>

#include "tokenwire/v1/generation.grpc.pb.h"

namespace pb = tokenwire::v1;

// gRPC retries a call only until its first message, so nothing is printed twice. It cannot tell a
// refusal from a crash that the request has caused, so a call gets two attempts: docs/retries.md.
constexpr char kServiceConfig[] = R"({
  "loadBalancingConfig": [{"round_robin": {}}],
  "retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},
  "methodConfig": [{
    "name": [{"service": "tokenwire.v1.GenerationService"}],
    "retryPolicy": {
      "maxAttempts": 2,
      "initialBackoff": "0.2s",
      "maxBackoff": "2s",
      "backoffMultiplier": 2,
      "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED"]
    }
  }]
})";

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: chat TARGET QUESTION\n";
    return 1;
  }
  grpc::ChannelArguments arguments;
  arguments.SetServiceConfigJSON(kServiceConfig);
  auto stub = pb::GenerationService::NewStub(
      grpc::CreateCustomChannel(argv[1], grpc::InsecureChannelCredentials(), arguments));

  pb::GenerateRequest request;
  pb::Message* question = request.mutable_chat()->add_messages();
  question->set_role(pb::ROLE_USER);
  question->set_content(argv[2]);
  request.mutable_sampling()->set_temperature(0);
  request.mutable_stopping()->set_max_tokens(200);

  // The deadline is for the whole answer. TryCancel would free the server's slot.
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(2));
  auto stream = stub->Generate(&context, request);
  pb::FinishReason finish = pb::FINISH_REASON_UNSPECIFIED;
  for (pb::GenerateResponse chunk; stream->Read(&chunk);) {
    std::cout << chunk.text() << std::flush;
    finish = chunk.finish_reason();
  }

  if (const grpc::Status status = stream->Finish(); !status.ok()) {
    // A status with no reason came from gRPC or from a proxy, not from Tokenwire.
    const auto& trailers = context.GetServerTrailingMetadata();
    const auto reason = trailers.find("tokenwire-error");
    std::cerr << "status " << status.error_code() << " ["
              << (reason == trailers.end() ? "" : reason->second)
              << "]: " << status.error_message() << '\n';
    return 1;
  }
  std::cout << std::endl;
  if (finish != pb::FINISH_REASON_EOS) {
    std::cerr << "cut short: " << pb::FinishReason_Name(finish) << '\n';
  }
}
