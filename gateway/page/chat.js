// The conversation. The tab remembers the request in progress, and after a reload reads its log again.
import { byId, call, element, events, pause } from "./api.js";

const state = JSON.parse(sessionStorage.getItem("chat")) ?? { messages: [], pending: null };
const save = () => sessionStorage.setItem("chat", JSON.stringify(state));

const ending = (text) => (text.length > 140 ? `…${text.slice(-139)}` : text);

function say(problem) {
  Object.assign(byId("problem"), { textContent: problem, hidden: !problem });
}

function show() {
  byId("turns").replaceChildren(...state.messages.map(({ role, content }) => element("div", `turn ${role}`, content)));
  byId("send").hidden = byId("clear").disabled = Boolean(state.pending);
  byId("stop").hidden = !state.pending?.id;
}

function showBeams(beams) {
  byId("search").hidden = beams.length === 0;
  byId("beams").replaceChildren(
    ...beams.map((beam) => element("li", "", element("small", "", beam.score.toFixed(2)), beam.text)),
  );
}

// Every try carries one key, so even a reload in the middle of a submit makes one request.
async function submit({ body, key }) {
  for (; ; await pause(1000)) {
    try {
      const response = await call("v1/requests", { method: "POST", body, headers: { "idempotency-key": key } });
      return (await response.json()).id;
    } catch (error) {
      if (error.final) throw error;
      say(`${error.message} Trying again…`);
    }
  }
}

async function answer() {
  const turns = byId("turns"), reply = element("div", "turn assistant");
  let beams = [], text = "", frame = null;
  // Once a frame, since events can come far faster than the page can be laid out.
  function draw() {
    const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
    frame = null;
    reply.textContent = text;
    showBeams(beams);
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  }
  try {
    show();
    showBeams(beams);
    state.pending.id ??= await submit(state.pending);
    save();
    show();
    turns.append(reply);
    turns.scrollTop = turns.scrollHeight;
    for await (const event of events(state.pending.id, say)) {
      if (event.type === "token") text += event.text;
      if (event.type === "error") say(event.error.message);
      if (event.type === "beams") {
        beams = event.beams.map((beam) => ({ ...beam, text: ending((beams[beam.parent]?.text ?? "") + beam.text) }));
      }
      frame ??= requestAnimationFrame(draw);
    }
  } catch (error) {
    say(error.message);
  }
  const unanswered = text ? null : state.messages.pop();
  if (unanswered) byId("message").value ||= unanswered.content;
  else state.messages.push({ role: "assistant", content: text });
  state.pending = null;
  save();
  show();
  turns.scrollTop = turns.scrollHeight;
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (state.pending) return;
  state.messages.push({ role: "user", content: byId("message").value });
  const body = { messages: state.messages, max_tokens: byId("length").valueAsNumber, beam_width: byId("width").valueAsNumber };
  state.pending = { body: JSON.stringify(body), key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  byId("message").value = "";
  save();
  say("");
  answer();
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});

byId("stop").addEventListener("click", () => {
  call(`v1/requests/${state.pending.id}/cancel`, { method: "POST" }).catch((error) => say(error.message));
});

byId("clear").addEventListener("click", () => {
  state.messages = [];
  save();
  say("");
  show();
  showBeams([]);
});

if (state.pending) answer();
else show();
