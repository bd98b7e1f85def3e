// Builds elements, and updates them in place.

export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that the model writes is ever read as HTML.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Makes the children of `parent`, from number `first` on, look like `wanted`. It keeps each node and
// character that it can, since a selection, the focus and a scroll position go with their node.
export function patch(parent, wanted, first = 0) {
  const present = [...parent.childNodes].slice(first);
  wanted.forEach((node, index) => {
    if (present[index]) patchNode(present[index], node);
    else parent.append(node);
  });
  for (const node of present.slice(wanted.length)) node.remove();
}

export function showText(parent, text) {
  patch(parent, text ? [new Text(text)] : []);
}

function patchNode(node, wanted) {
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  // A button's label is its own: it may be saying what a press did.
  if (node instanceof HTMLButtonElement || node.isEqualNode(wanted)) return;
  if (node instanceof Text) return patchText(node, wanted.data);
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patch(node, [...wanted.childNodes]);
}

function patchText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}
