// Each stage's health and load, from /v1/status.
import { byId, call, element, sleep } from "./api.js";

const ORDER = ["gateway", "broker", "tokenizer", "worker", "detokenizer"];

function row(health, name, process, load) {
  return element("tr", "", element("td", health, name), element("td", "", process), element("td", "", load));
}

function load(stage, queued) {
  if (stage.role === "broker") return `${queued} queued`;
  if (stage.role !== "worker") return `${stage.requests} open`;
  const cache = ((100 * stage.kv_tokens_used) / stage.kv_tokens).toFixed(1);
  return `${stage.running} running, ${stage.waiting} waiting, cache ${cache}% (${stage.backend})`;
}

function showHealth(className, textContent) {
  Object.assign(byId("health"), { className, textContent });
}

function showStatus({ model, ready, missing, queued, stages }) {
  byId("model").textContent = model;
  if (ready) showHealth("up", "Ready");
  else showHealth("down", `Waiting for ${missing.join(", ")}`);
  stages.sort((one, other) => ORDER.indexOf(one.role) - ORDER.indexOf(other.role));
  byId("stages").replaceChildren(
    ...stages.map((stage) => {
      const name = stage.role === "worker" ? `worker ${stage.group}.${stage.rank}` : stage.role;
      return row("up", name, `${stage.pid} on ${stage.host}`, load(stage, queued));
    }),
    ...missing.map((role) => row("down", role, "down", "")),
  );
}

while (byId("key-form").hidden) {
  try {
    const response = await call("v1/status");
    showStatus(await response.json());
  } catch (error) {
    showHealth("down", error.final ? "Needs a key" : "Gateway unreachable");
    byId("stages").replaceChildren();
  }
  await sleep(1000);
}
