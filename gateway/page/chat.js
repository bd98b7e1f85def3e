// The conversation. The tab remembers the request in progress, and after a reload reads its log again.
import { byId, call, element, events, sleep } from "./api.js";

const state = JSON.parse(sessionStorage.getItem("chat")) ?? { messages: [], pending: null };
const save = () => sessionStorage.setItem("chat", JSON.stringify(state));

const tail = (text) => (text.length > 140 ? `…${text.slice(-139)}` : text);

function showProblem(problem) {
  Object.assign(byId("problem"), { textContent: problem, hidden: !problem });
}

function showChat() {
  byId("turns").replaceChildren(...state.messages.map(({ role, content }) => element("div", `turn ${role}`, content)));
  byId("send").hidden = Boolean(state.pending);
  byId("clear").disabled = Boolean(state.pending);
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
  while (true) {
    try {
      const response = await call("v1/requests", { method: "POST", body, headers: { "idempotency-key": key } });
      return (await response.json()).id;
    } catch (error) {
      if (error.final) throw error;
      showProblem(`${error.message} Trying again…`);
    }
    await sleep(1000);
  }
}

async function streamReply() {
  const turns = byId("turns");
  const reply = element("div", "turn assistant");
  let beams = [];
  let text = "";
  let animationFrame = null;
  // Once a frame, since events can come far faster than the page can be laid out.
  function render() {
    const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
    animationFrame = null;
    reply.textContent = text;
    showBeams(beams);
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  }
  try {
    showChat();
    showBeams(beams);
    state.pending.id ??= await submit(state.pending);
    save();
    showChat();
    turns.append(reply);
    turns.scrollTop = turns.scrollHeight;
    for await (const event of events(state.pending.id, showProblem)) {
      if (event.type === "token") text += event.text;
      if (event.type === "error") showProblem(event.error.message);
      if (event.type === "beams") {
        beams = event.beams.map((beam) => ({ ...beam, text: tail((beams[beam.parent]?.text ?? "") + beam.text) }));
      }
      animationFrame ??= requestAnimationFrame(render);
    }
  } catch (error) {
    showProblem(error.message);
  }
  const unanswered = text ? null : state.messages.pop();
  if (unanswered) byId("message").value ||= unanswered.content;
  else state.messages.push({ role: "assistant", content: text });
  state.pending = null;
  save();
  showChat();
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
  showProblem("");
  streamReply();
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});

byId("stop").addEventListener("click", () => {
  call(`v1/requests/${state.pending.id}/cancel`, { method: "POST" }).catch((error) => showProblem(error.message));
});

byId("clear").addEventListener("click", () => {
  state.messages = [];
  save();
  showProblem("");
  showChat();
  showBeams([]);
});

if (state.pending) streamReply();
else showChat();
