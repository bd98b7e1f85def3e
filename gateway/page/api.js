// Calls to the server, with the API key when there is one.

export const byId = (id) => document.getElementById(id);
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Strings become text nodes, so nothing that the model writes is ever read as HTML.
export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  location.reload();
});

// An error that trying again cannot help has `final` set.
export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) byId("key-form").hidden = false;
  const { error } = await response.json();
  throw Object.assign(new Error(error.message), { final: !error.retryable });
}

// Yields the text of each SSE frame in a response.
async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const parts = (unfinished + value).split("\n\n");
    unfinished = parts.pop();
    yield* parts;
  }
}

// Yields a request's events from its first. EventSource would do, but cannot send a key.
export async function* events(id, showProblem) {
  let after = 0;
  while (true) {
    try {
      const response = await call(`v1/requests/${id}/events?after=${after}`);
      showProblem("");
      for await (const frame of frames(response)) {
        const match = frame.match(/^id: .*:(\d+)\ndata: (.*)/m);
        // A frame with no id is one gateway's failure, and the request goes on.
        if (!match) continue;
        const [, number, data] = match;
        const event = JSON.parse(data);
        after = number;
        yield event;
        if (event.type === "done" || event.type === "error") return;
      }
    } catch (error) {
      if (error.final) throw error;
      showProblem("Reconnecting…");
    }
    await sleep(500);
  }
}
