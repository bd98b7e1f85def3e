// The models and adapters, and which of them the next question goes to.
import { byId, element, patch, showText } from "./dom.js";
import { recall, remember } from "./storage.js";

const picker = byId("model-picker");
// Null leaves it to the server's default.
let chosen = recall("model");
let defaultName = null;

// The fields to add to a request's body.
export const modelFields = () => (chosen ? { model: chosen } : {});

function row({ name, base, version, ready, problem, queued, workers, old_versions: oldVersions }) {
  const versions = [version ?? "not loaded", ...oldVersions.map((old) => `${old.version} (old)`)];
  const load = base ? `adapter on ${base}` : `${workers} ${workers === 1 ? "worker" : "workers"}, ${queued} queued`;
  const cells = [element("td", ready ? "up" : "down", name), element("td", "", versions.join(", ")), element("td", "", problem ?? load)];
  return element("tr", "", ...cells);
}

function showChoices(names) {
  // A chosen one that has gone stays, so that its question is refused and not answered by another.
  const selected = chosen ?? defaultName;
  const choices = names.includes(selected) ? names : [selected, ...names];
  const shown = [...picker.options].map((option) => option.value);
  // New options would close an open list.
  if (JSON.stringify(shown) !== JSON.stringify(choices)) picker.replaceChildren(...choices.map((name) => new Option(name, name)));
  if (picker.value !== selected) picker.value = selected;
  byId("model-choice").hidden = choices.length < 2;
  showText(byId("model"), selected);
}

export function showModels(models, nameOfDefault) {
  defaultName = nameOfDefault;
  patch(byId("models"), models.map(row));
  showChoices(models.map(({ name }) => name));
}

picker.addEventListener("change", () => {
  chosen = picker.value === defaultName ? null : picker.value;
  remember("model", chosen);
  showText(byId("model"), picker.value);
});
