// A block of code, with a button that copies it.
import { element } from "./dom.js";

export function codeBlock(code, language) {
  const button = element("button", "", "Copy");
  const pre = Object.assign(element("pre", "", element("code", "", code)), { tabIndex: 0 });
  button.addEventListener("click", async () => {
    button.textContent = (await copy(pre)) ? "Copied" : "Selected: copy it by hand";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  return element("div", "code", element("div", "code-bar", element("small", "", language), button), pre);
}

async function copy(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    // Over plain HTTP from another host there is no `navigator.clipboard`.
    getSelection().selectAllChildren(node);
    const copied = document.execCommand("copy");
    if (copied) getSelection().removeAllRanges();
    return copied;
  }
}
