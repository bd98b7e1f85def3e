// The conversation. The tab remembers the request in progress, and after a reload reads on in its log.
import { call, followEvents, retrying } from "./api.js";
import { extendBeams, showBeams } from "./beams.js";
import { cancel } from "./cancellations.js";
import { byId, showText } from "./dom.js";
import { giveBack, takeDraft } from "./draft.js";
import { modelFields } from "./models.js";
import { beforeLeaving, recall, remember } from "./storage.js";
import { addQuestion, addReply, keepTurns, restoreScroll, scrollToEnd } from "./turns.js";

const state = recall("chat") ?? { messages: [], pending: null };
const save = () => remember("chat", state);
const showProblem = (problem) => showText(byId("problem"), problem);
let exchange = null;

// The buttons keep their places, or the second click on Send would land on Stop. `disabled` would drop the focus.
function showButtons() {
  byId("send").setAttribute("aria-disabled", Boolean(state.pending));
  byId("stop").setAttribute("aria-disabled", !state.pending);
}

const isEmpty = (reply) => !reply.content.trim() && !reply.reasoning.trim();

// One question's request, from submitting it to the end of its reply.
class Exchange {
  #pending;
  #showReply;
  #animationFrame = null;
  #ended = new AbortController();

  constructor(pending) {
    this.#pending = pending;
    pending.reply ??= { role: "assistant", content: "", reasoning: "" };
    pending.beams ??= [];
    this.#showReply = addReply(pending.reply);
    this.#render();
    showButtons();
  }

  async run() {
    const pending = this.#pending;
    const { signal } = this.#ended;
    const onFailure = (error) => showProblem(`${error.message} Trying again until you press Stop…`);
    try {
      pending.id ??= await retrying(() => this.#submit(), { signal, onFailure });
      if (signal.aborted) return cancel(pending.id);
      save();
      const onEvent = (event, number) => this.#apply(event, number);
      await followEvents(pending.id, pending.after ?? 0, { signal, onEvent, onFailure, onConnected: () => showProblem("") });
    } catch (error) {
      // The key's form explains a refused key, and goes when that is put right.
      if (!signal.aborted) this.#cutShort(`Failed: ${error.message}`, error.status === 401 ? "" : error.message);
    }
  }

  stop() {
    if (this.#pending.id) cancel(this.#pending.id);
    this.#cutShort("You stopped this reply.", "");
  }

  // Every try carries one key, so even a reload in the middle of a submit makes one request.
  async #submit() {
    const { body, key } = this.#pending;
    const response = await call("v1/requests", { method: "POST", body, headers: { "idempotency-key": key } });
    return (await response.json()).id;
  }

  #apply(event, number) {
    const pending = this.#pending;
    const { reply } = pending;
    pending.after = number;
    switch (event.type) {
      case "accepted":
        pending.maxTokens = event.max_tokens;
        break;
      case "token":
        reply.content += event.text;
        reply.reasoning += event.reasoning ?? "";
        if (event.finish_reason === "length") reply.ending = `Cut off at the limit of ${pending.maxTokens} tokens.`;
        break;
      case "beams":
        pending.beams = extendBeams(pending.beams, event);
        break;
      case "error":
        return this.#cutShort(`Failed: ${event.error.message}`, event.error.message);
      case "done":
        if (event.state === "cancelled") return this.#cutShort("Cancelled on the server.", "Cancelled on the server.");
        if (!reply.content.trim()) reply.ending ??= "The model ended its reply without an answer.";
        return this.#keepReply();
    }
    // Once a frame, since events can come far faster than the page can be laid out.
    this.#animationFrame ??= requestAnimationFrame(() => this.#render());
  }

  #render() {
    this.#animationFrame = null;
    this.#showReply({ whole: false });
    showBeams(this.#pending.beams);
  }

  // A reply that has begun stays, with `ending` under it. Otherwise the question is withdrawn, with `problem`.
  #cutShort(ending, problem) {
    const { reply } = this.#pending;
    reply.ending = ending;
    if (!isEmpty(reply)) return this.#keepReply();
    giveBack(state.messages.pop().content);
    keepTurns(state.messages.length);
    this.#end(problem);
  }

  #keepReply() {
    state.messages.push(this.#pending.reply);
    this.#showReply({ whole: true });
    this.#end("");
  }

  #end(problem) {
    this.#ended.abort();
    cancelAnimationFrame(this.#animationFrame);
    state.pending = exchange = null;
    save();
    showBeams([]);
    showProblem(problem);
    showButtons();
  }
}

function startExchange() {
  exchange = new Exchange(state.pending);
  exchange.run();
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("message").focus();
  const draft = !exchange && takeDraft();
  if (!draft) return;
  state.messages.push({ role: "user", content: draft.content });
  const messages = state.messages.map(({ role, content }) => ({ role, content }));
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  state.pending = { body: JSON.stringify({ ...modelFields(), messages, ...draft.settings }), key };
  save();
  showProblem("");
  addQuestion(draft);
  startExchange();
  scrollToEnd();
});

byId("stop").addEventListener("click", () => {
  exchange?.stop();
  byId("message").focus();
});

byId("clear").addEventListener("click", () => {
  exchange?.stop();
  state.messages = [];
  save();
  showProblem("");
  keepTurns(0);
  byId("message").focus();
});

for (const message of state.messages) {
  if (message.role === "user") addQuestion(message);
  else addReply(message)({ whole: true });
}
if (state.pending) startExchange();
showButtons();
restoreScroll();
beforeLeaving(save);
