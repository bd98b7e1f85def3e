// Each stage's health and load, from /v1/status.
import { call, sleep } from "./api.js";
import { byId, element, patch, showText } from "./dom.js";
import { whileAskingForKey } from "./key.js";
import { showModels } from "./models.js";

const ORDER = ["gateway", "broker", "tokenizer", "worker", "detokenizer"];
// A frozen gateway never answers, and must not go on looking ready.
const TIMEOUT_MILLISECONDS = 10_000;

function row(health, name, process, load) {
  return element("tr", "", element("td", health, name), element("td", "", process), element("td", "", load));
}

function load(stage, queued) {
  if (stage.role === "broker") return `${queued} queued`;
  if (stage.role !== "worker") return `${stage.requests} open`;
  const cache = ((100 * stage.kv_tokens_used) / stage.kv_tokens).toFixed(1);
  const failure = stage.self_check_failure ? `. Self-check failed: ${stage.self_check_failure}` : "";
  return `${stage.running} running, ${stage.waiting} waiting, cache ${cache}% (${stage.backend})${failure}`;
}

function showHealth(className, text) {
  byId("health").className = className;
  showText(byId("health"), text);
}

function showStatus({ model, models = [], ready, missing, queued, stages }) {
  showModels(models, model);
  const hasFailedCheck = stages.some((stage) => stage.self_check_failure);
  if (ready) showHealth("up", hasFailedCheck ? "Ready, but a GPU failed its self-check" : "Ready");
  else showHealth("down", `Waiting for ${missing.join(", ")}`);
  stages.sort((one, other) => ORDER.indexOf(one.role) - ORDER.indexOf(other.role));
  patch(byId("stages"), [
    ...stages.map((stage) => {
      const name = stage.role === "worker" ? `worker ${stage.group}.${stage.rank}` : stage.role;
      const runs = stage.model && models.length > 1 ? `${stage.model}: ` : "";
      const health = stage.self_check_failure ? "down" : "up";
      return row(health, name, `${stage.pid} on ${stage.host}`, runs + load(stage, queued));
    }),
    ...missing.map((role) => row("down", role, "down", "")),
  ]);
}

while (true) {
  try {
    const response = await call("v1/status", { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
    showStatus(await response.json());
  } catch (error) {
    showHealth("down", error.status === 401 ? "Needs a key" : "Gateway unreachable");
    byId("stages").replaceChildren();
    byId("models").replaceChildren();
    if (error.status === 401) {
      await whileAskingForKey();
      continue;
    }
  }
  await sleep(1000);
}
