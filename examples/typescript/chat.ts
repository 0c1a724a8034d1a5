// Streams an answer from Tokenwire, and goes on with it if its replica is lost.
//
//   npm ci && npm run build
//   node build/chat.js localhost:50051 "Why is the sky blue?"

import { credentials } from "@grpc/grpc-js";
import {
  FinishReason,
  finishReasonToJSON,
  GenerateRequest,
  GenerationServiceClient,
  Role,
} from "./gen/tokenwire/v1/generation.js";
import { generate } from "./resume.js";
import { isStatus, reasonOf } from "./retries.js";

// There is no retry policy, since `generate` owns all retries.
const serviceConfig = { loadBalancingConfig: [{ round_robin: {} }] };

const [target, question] = process.argv.slice(2);
if (process.argv.length !== 4) {
  console.error("usage: chat TARGET QUESTION");
  process.exit(1);
}
const client = new GenerationServiceClient(target, credentials.createInsecure(), {
  "grpc.service_config": JSON.stringify(serviceConfig),
  "grpc.max_reconnect_backoff_ms": 2000,
  // A machine that loses power closes no connection, so only a ping finds its streams broken.
  "grpc.keepalive_time_ms": 20_000,
});
const request = GenerateRequest.create({
  chat: { messages: [{ role: Role.ROLE_USER, content: question }] },
  sampling: { temperature: 0 },
  stopping: { maxTokens: 200 },
});

try {
  let finish = FinishReason.FINISH_REASON_UNSPECIFIED;
  for await (const chunk of generate(client, request, Date.now() + 120_000)) {
    process.stdout.write(chunk.text);
    finish = chunk.finishReason;
  }
  console.log();
  if (finish !== FinishReason.FINISH_REASON_EOS) {
    console.error(`cut short: ${finishReasonToJSON(finish)}`);
  }
} catch (error) {
  if (!isStatus(error)) throw error;
  console.error(`status ${error.code} [${reasonOf(error)}]: ${error.details}`);
  process.exitCode = 1;
} finally {
  client.close();
}
