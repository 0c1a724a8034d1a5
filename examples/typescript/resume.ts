// A stream of one choice that outlives its replica: docs/api.md, "Resumable streams".

import { setTimeout as sleep } from "node:timers/promises";
import { type ServiceError, status } from "@grpc/grpc-js";
import type {
  GenerateRequest,
  GenerateResponse,
  GenerationServiceClient,
  Resume,
} from "./gen/tokenwire/v1/generation.js";

const ATTEMPTS = 10;
// With no reason, these come from a broken connection, a proxy, or a server that is exiting.
const BROKEN = [status.INTERNAL, status.UNKNOWN, status.CANCELLED];
// The request was valid where it began, so these are about the replica. The next one may do.
const UNFIT = /^(RESUME_INCOMPATIBLE|UNSUPPORTED|UNKNOWN_(FIELD|MODEL|ADAPTER))$/;

/** `deadline` is for the whole answer. Leaving the loop cancels the call and frees its slot. */
export async function* generate(
  client: GenerationServiceClient,
  request: GenerateRequest,
  deadline: number,
): AsyncGenerator<GenerateResponse> {
  const held: Resume = { resumeToken: "", tokenIds: [] };
  let begun = false;
  let answered = false;
  let finished = false;
  let deaths = 0;
  for (let attempt = 0; ; attempt++) {
    const next: GenerateRequest = answered ? { ...request, resume: held } : request;
    const call = client.generate(next, { deadline });
    try {
      for await (const chunk of call as AsyncIterable<GenerateResponse>) {
        begun = true;
        answered ||= !chunk.progress; // A heartbeat is no part of the answer.
        finished = Boolean(chunk.finishReason);
        held.resumeToken = chunk.start?.resumeToken ?? held.resumeToken;
        held.tokenIds.push(...chunk.tokenIds);
        yield chunk;
      }
      return;
    } catch (error) {
      if (finished) return;
      if (!(begun && isStatus(error) && isPassing(error))) throw error;
      if (answered && !(held.resumeToken && held.tokenIds.length)) throw error;
      // This request may be what kills them.
      if (reasonOf(error) === "ENGINE_DEAD" && ++deaths > 1) throw error;
      const pause = Math.min(100 * 2 ** attempt, 5000) * (0.8 + 0.4 * Math.random());
      if (attempt === ATTEMPTS || Date.now() + pause > deadline) throw error;
      await sleep(pause);
    } finally {
      call.cancel();
    }
  }
}

export function isStatus(error: unknown): error is ServiceError {
  return error instanceof Error && "metadata" in error;
}

/** Empty if the status came from gRPC or from a proxy, not from Tokenwire. */
export function reasonOf(error: ServiceError): string {
  return error.metadata.get("tokenwire-error").join();
}

function isPassing(error: ServiceError): boolean {
  const reason = reasonOf(error);
  if (error.code === status.UNAVAILABLE || reason === "QUEUE_FULL") return true;
  return reason ? UNFIT.test(reason) : BROKEN.includes(error.code);
}
