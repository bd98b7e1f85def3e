// The API key, and the form that asks for it.
import { byId, showText } from "./dom.js";
import { recall, remember } from "./storage.js";

const form = byId("key-form");
const field = byId("key");
let key = recall("api key") ?? "";

export const currentKey = () => key;

export async function whileAskingForKey() {
  while (!form.hidden) await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
}

export function keyWasRefused(refusedKey) {
  // An answer may be to a call from before the key was changed.
  if (refusedKey !== key) return;
  if (form.hidden) ask(key && "The server refused that key. Check it and try again.");
  else if (document.activeElement !== field) focusField();
}

function ask(problem) {
  form.hidden = false;
  showText(byId("key-problem"), problem);
  focusField();
}

function focusField() {
  // Someone who is typing a question must not find the rest of it in this field.
  if (document.activeElement === byId("message") && byId("message").value) return;
  field.focus();
  field.select();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const entered = field.value.trim();
  // A browser will not send these in a header, and fails as it does when the server is down.
  const [stray] = entered.match(/[^ -~]/u) ?? [];
  if (stray) {
    const codePoint = stray.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    return ask(`A key cannot contain ${stray} (U+${codePoint}). It may have been copied with the key.`);
  }
  if (!entered) return ask("The key is blank.");
  key = entered;
  remember("api key", key);
  form.hidden = true;
  byId("message").focus();
});
