// What this tab remembers across a reload. Where storage is forbidden or full, the page works without it.

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch (error) {
    console.warn(`A reload will not keep the latest ${name}.`, error);
  }
}

// For what changes too often to be written each time. A phone may discard a hidden tab without `pagehide`.
export function beforeLeaving(save) {
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save);
}
