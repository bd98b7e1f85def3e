// The live hypotheses of a beam search.
import { byId, element, patch } from "./dom.js";

const SHOWN_CHARACTERS = 140;

function tail(text) {
  const characters = [...text];
  return characters.length > SHOWN_CHARACTERS ? `…${characters.slice(1 - SHOWN_CHARACTERS).join("")}` : text;
}

export function extendBeams(beams, event) {
  return event.beams.map(({ parent, score, text }) => ({ score, text: tail((beams[parent]?.text ?? "") + text) }));
}

export function showBeams(beams) {
  byId("search").hidden = beams.length === 0;
  const row = ({ score, text }) => element("li", "", element("small", "", score.toFixed(2)), element("span", "", element("bdi", "", text)));
  patch(byId("beams"), beams.map(row));
}
