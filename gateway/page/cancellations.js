// Stop takes effect on the page at once. The server is told as soon as it can be, even after a reload.
import { call, retrying } from "./api.js";
import { recall, remember } from "./storage.js";

const untold = new Set(recall("cancellations"));

export async function cancel(id) {
  remember("cancellations", [...untold.add(id)]);
  // A refusal means that the request has expired, or is another key's: there is nothing left to do.
  await retrying(() => call(`v1/requests/${id}/cancel`, { method: "POST" })).catch(() => {});
  untold.delete(id);
  remember("cancellations", [...untold]);
}

untold.forEach((id) => cancel(id));
