// Whether, and after what pause, a call is tried again: docs/retries.md.

import { type ServiceError, status } from "@grpc/grpc-js";

type Failure = "final" | "suspect" | "unavailable" | "evicted" | "full" | "unfit";

const NEW_CALL_RETRIES = 4;
const RESUME_ATTEMPTS = 10;
const THROTTLE_TOKENS = 100;
const BROKEN = [status.UNAVAILABLE, status.INTERNAL, status.UNKNOWN, status.CANCELLED];
const UNFIT = /^(RESUME_INCOMPATIBLE|UNSUPPORTED|UNKNOWN_(FIELD|MODEL|ADAPTER))$/;
// gRPC and Envoy say only in words that a request was never sent.
const UNSENT = [
  /No connection established|Name resolution failed|no healthy upstream/,
  /reset reason: ((local |remote )?(connection failure|refused stream)|connection timeout|overflow)/,
];

// All calls share this bucket. A retry after QUEUE_FULL takes a token, and returns it on success.
let tokens = THROTTLE_TOKENS;

/** The tries of one call. */
export class Attempts {
  private retries = 0;
  private tokensTaken = 0;
  private begun = false;
  private hasMessage = false;
  private suspected = false;
  private displaced = false;

  answered(): void {
    if (!this.hasMessage) tokens = Math.min(tokens + this.tokensTaken + 0.1, THROTTLE_TOKENS);
    if (!this.begun) this.retries = 0;
    this.tokensTaken = 0;
    this.begun = this.hasMessage = true;
  }

  /** The milliseconds until the next try, or `undefined` if there is to be none. */
  pauseAfter(error: ServiceError): number | undefined {
    const failure = classify(error, this.hasMessage);
    this.hasMessage = false;
    this.displaced ||= this.begun || failure === "suspect" || failure === "evicted";
    if (!this.allows(failure)) return undefined;
    const asked = Number(trailer(error, "grpc-retry-pushback-ms"));
    const backoff = Math.min(100 * 2 ** this.retries++, 5000);
    return Math.max(backoff, asked) * (1 + 0.4 * Math.random());
  }

  private allows(failure: Failure): boolean {
    if (this.retries >= (this.displaced ? RESUME_ATTEMPTS : NEW_CALL_RETRIES)) return false;
    switch (failure) {
      case "final":
        return false;
      case "suspect":
        if (this.suspected) return false;
        this.suspected = true;
        return true;
      case "unfit":
        return this.begun; // The request was valid there, so the next replica may take it.
      case "full":
        return this.displaced || this.takeToken();
      default:
        return true;
    }
  }

  private takeToken(): boolean {
    if (tokens < 1) return false;
    tokens--;
    this.tokensTaken++;
    return true;
  }
}

export function isStatus(error: unknown): error is ServiceError {
  return error instanceof Error && "metadata" in error;
}

/** Empty if the status came from gRPC or from a proxy, not from Tokenwire. */
export function reasonOf(error: ServiceError): string {
  return trailer(error, "tokenwire-error");
}

function classify(error: ServiceError, hasMessage: boolean): Failure {
  const verdict = trailer(error, "tokenwire-retry");
  const reason = reasonOf(error);
  if (verdict === "never") return "final";
  if (verdict === "once") return "suspect";
  if (verdict === "safe") {
    if (reason === "QUEUE_FULL") return "full";
    return reason === "LOADING" ? "unavailable" : "evicted";
  }
  if (reason) return UNFIT.test(reason) ? "unfit" : "final";
  if (!BROKEN.includes(error.code)) return "final";
  // CANCELLED proves nothing here, since Node.js may report a dropped connection that way.
  const unsent = UNSENT.some((words) => words.test(error.details));
  return unsent && !hasMessage ? "unavailable" : "suspect";
}

function trailer(error: ServiceError, name: string): string {
  return error.metadata.get(name).join();
}
