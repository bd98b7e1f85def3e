// Calls to the server. An error that trying again cannot help has `final` set.
import { currentKey, keyWasRefused } from "./key.js";

const RETRY_MILLISECONDS = 500;

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export async function call(path, options = {}) {
  const key = currentKey();
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) keyWasRefused(key);
  // A proxy's errors are not in the server's format.
  const { error } = (await response.json().catch(() => null)) ?? {};
  const retryable = error?.retryable ?? (status >= 500 || status === 429);
  throw Object.assign(new Error(error?.message ?? `The server answered ${status}.`), { status, final: !retryable });
}

// `signal` ends the tries, but not one under way, whose result the caller may need to undo.
export async function retrying(attempt, { signal, onFailure } = {}) {
  while (true) {
    try {
      return await attempt();
    } catch (error) {
      if (error.final || signal?.aborted) throw error;
      onFailure?.(error);
    }
    await sleep(RETRY_MILLISECONDS);
    signal?.throwIfAborted();
  }
}

// Yields the text of each SSE frame in a response.
async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const parts = (unfinished + value).split("\n\n");
    unfinished = parts.pop();
    yield* parts;
  }
}

// Passes on a request's events after number `after`, to its last. EventSource would do, but cannot send a key.
export function followEvents(id, after, { signal, onEvent, onConnected, onFailure }) {
  async function readToTheEnd() {
    const response = await call(`v1/requests/${id}/events?after=${after}`, { signal });
    onConnected();
    for await (const frame of frames(response)) {
      signal.throwIfAborted();
      const match = frame.match(/^id: .*:(\d+)\ndata: (.*)/m);
      // A frame with no id is one gateway's failure, and the request goes on.
      if (!match) continue;
      const event = JSON.parse(match[2]);
      after = Number(match[1]);
      onEvent(event, after);
      if (event.type === "done" || event.type === "error") return;
    }
    throw new Error("The connection broke.");
  }
  return retrying(readToTheEnd, { signal, onFailure });
}
