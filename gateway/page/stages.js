// Each stage's health and load, from /v1/status.
import { byId, call, element, pause } from "./api.js";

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

function show({ model, ready, missing, queued, stages }) {
  byId("model").textContent = model;
  Object.assign(byId("health"), ready ? { className: "up", textContent: "Ready" } : { className: "down", textContent: `Waiting for ${missing.join(", ")}` });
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
    show(await (await call("v1/status")).json());
  } catch (error) {
    Object.assign(byId("health"), { className: "down", textContent: error.final ? "Needs a key" : "Gateway unreachable" });
    byId("stages").replaceChildren();
  }
  await pause(1000);
}
