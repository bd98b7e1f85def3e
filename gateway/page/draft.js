// The message being written, and its settings. Both outlast a reload.
import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";

const message = byId("message");
const fields = [message, byId("width"), byId("length")];
const save = () => remember("draft", Object.fromEntries(fields.map(({ id, value }) => [id, value])));

// Gives null if nothing is written.
export function takeDraft() {
  const content = message.value;
  if (!content.trim()) return null;
  message.value = "";
  save();
  return { content, settings: { beam_width: byId("width").valueAsNumber, max_tokens: byId("length").valueAsNumber } };
}

// Puts an unanswered question back, ahead of whatever has been typed since, and without moving the caret in that.
export function giveBack(question) {
  const { value, selectionStart, selectionEnd } = message;
  const before = value ? `${question}\n\n` : question;
  message.value = before + value;
  message.setSelectionRange(before.length + selectionStart, before.length + selectionEnd);
  save();
}

const saved = recall("draft") ?? {};
for (const field of fields) {
  // Anything typed while the page was loading is newer.
  if (field.value === field.defaultValue) field.value = saved[field.id] ?? field.value;
  field.addEventListener("input", save);
}

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  message.form.requestSubmit();
});
