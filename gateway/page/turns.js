// Shows the conversation, and follows its end unless the reader is elsewhere.
import { byId, element, showText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { beforeLeaving, recall, remember } from "./storage.js";

const turns = byId("turns");
let position = recall("scroll") ?? { top: 0, following: true };

function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && turns.contains(selection.anchorNode);
}

function notePosition() {
  const top = turns.scrollTop;
  const atEnd = turns.scrollHeight - top - turns.clientHeight < 2;
  // The end also moves away when a reply grows, so only a move upwards leaves it.
  position = { top, following: atEnd || (position.following && top >= position.top) };
}

function follow() {
  notePosition();
  if (position.following && !isSelecting()) scrollToEnd();
}

export function scrollToEnd() {
  turns.scrollTop = turns.scrollHeight;
  position = { top: turns.scrollTop, following: true };
}

export function restoreScroll() {
  if (position.following) scrollToEnd();
  else turns.scrollTop = position.top;
}

export function addQuestion({ content }) {
  turns.append(element("div", "turn user", content));
}

// Gives a function that brings the turn up to date with `reply`.
export function addReply(reply) {
  const reasoning = new MarkdownView();
  const answer = new MarkdownView();
  const details = element("details", "reasoning", element("summary", "", "Reasoning"), reasoning.node);
  const ending = element("p", "ending");
  const turn = element("div", "turn assistant", details, element("div", "answer", answer.node), ending);
  Object.assign(details, { hidden: true, open: !reply.folded });
  details.addEventListener("toggle", () => (reply.folded = !details.open));
  turns.append(turn);

  return ({ whole }) => {
    details.hidden = !reply.reasoning?.trim();
    for (const [view, text] of [[reasoning, reply.reasoning ?? ""], [answer, reply.content]]) {
      if (whole) view.showWhole(text);
      else view.showSoFar(text);
    }
    showText(ending, reply.ending);
    // So that a screen reader reads the reply once, not at every token.
    turn.setAttribute("aria-busy", !whole);
  };
}

export function keepTurns(count) {
  for (const turn of [...turns.children].slice(count)) turn.remove();
}

turns.addEventListener("scroll", notePosition);
new ResizeObserver(follow).observe(turns);
new MutationObserver(follow).observe(turns, { childList: true, characterData: true, subtree: true });
beforeLeaving(() => remember("scroll", position));
