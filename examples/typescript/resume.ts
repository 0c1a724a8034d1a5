// A stream of one choice that outlives its replica: docs/api.md, "Resumable streams".

import { setTimeout as sleep } from "node:timers/promises";
import type {
  GenerateRequest,
  GenerateResponse,
  GenerationServiceClient,
  Resume,
} from "./gen/tokenwire/v1/generation.js";
import { Attempts, isStatus } from "./retries.js";

/** `deadline` is for the whole answer. Leaving the loop cancels the call and frees its slot. */
export async function* generate(
  client: GenerationServiceClient,
  request: GenerateRequest,
  deadline: number,
): AsyncGenerator<GenerateResponse> {
  const held: Resume = { resumeToken: "", tokenIds: [] };
  const attempts = new Attempts();
  let hasContent = false;
  let finished = false;
  for (;;) {
    const next: GenerateRequest = hasContent ? { ...request, resume: held } : request;
    const call = client.generate(next, { deadline });
    try {
      for await (const chunk of call as AsyncIterable<GenerateResponse>) {
        attempts.answered();
        hasContent ||= !chunk.progress; // A heartbeat is no part of the answer.
        finished = Boolean(chunk.finishReason);
        held.resumeToken = chunk.start?.resumeToken ?? held.resumeToken;
        held.tokenIds.push(...chunk.tokenIds);
        yield chunk;
      }
      return;
    } catch (error) {
      if (finished) return;
      if (hasContent && !(held.resumeToken && held.tokenIds.length)) throw error;
      const pause = isStatus(error) ? attempts.pauseAfter(error) : undefined;
      if (pause === undefined || Date.now() + pause > deadline) throw error;
      await sleep(pause);
    } finally {
      call.cancel();
    }
  }
}
