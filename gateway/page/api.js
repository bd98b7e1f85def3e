// Calls to the server, with the API key when there is one.

export const byId = (id) => document.getElementById(id);
export const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

// Strings become text nodes, so nothing that the model writes is ever read as markup.
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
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

// Yields a request's events from its first. EventSource would do, but cannot send a key.
export async function* events(id, onTrouble) {
  for (let after = 0; ; await pause(500)) {
    try {
      const response = await call(`v1/requests/${id}/events?after=${after}`);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      onTrouble("");
      for (let text = "", piece; !(piece = await reader.read()).done; ) {
        const frames = (text + piece.value).split("\n\n");
        text = frames.pop();
        // A frame with no id is one gateway's failure, and the request goes on.
        for (const [, number, data] of frames.map((frame) => frame.match(/^id: .*:(\d+)\ndata: (.*)/m)).filter(Boolean)) {
          const event = JSON.parse(data);
          after = number;
          yield event;
          if (event.type === "done" || event.type === "error") return;
        }
      }
    } catch (error) {
      if (error.final) throw error;
      onTrouble("Reconnecting…");
    }
  }
}
