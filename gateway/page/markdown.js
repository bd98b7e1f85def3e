// Markdown as elements. They are built from the parser's tokens, so no string is ever read as HTML.
import { codeBlock } from "./code.js";
import { element, patch } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

const parser = new MarkdownIt({ html: false });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

// A line that so far is only markup. Shown, it could turn the paragraph above into a heading for a moment.
const UNDECIDED_LINE = /^[\s\-=`~*_#>|:+]*$/;
// The last block can still join the one before it, as "2" joins a list on becoming "2.".
const NUM_OPEN_BLOCKS = 2;

function link(href, ...children) {
  const node = element("a", "", ...children);
  return href ? Object.assign(node, { href, target: "_blank", rel: "noopener noreferrer" }) : node;
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  // The content security policy forbids the `style` that aligns a table's cell.
  const node = element(token.tag, token.attrGet("style")?.replace("text-align:", "align-"));
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  return node;
}

function leaves(token) {
  switch (token.type) {
    case "inline":
      return nodesOf(token.children);
    case "fence":
    case "code_block":
      return [codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0])];
    case "code_inline":
      return [element("code", "", token.content)];
    case "image":
      // Fetching it would tell its host whatever the model put in the address.
      return [link(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`)];
    case "softbreak":
    case "hardbreak":
    case "hr":
      return [element(token.tag)];
    default:
      return token.content ? [token.content] : [];
  }
}

function nodesOf(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else for (const node of leaves(token)) open.at(-1).append(node);
  }
  return [...open[0].childNodes];
}

// Shows a text that grows. Only its last blocks are parsed again, until it is whole.
export class MarkdownView {
  node = element("div", "markdown");
  #numSettledBlocks = 0;
  #numSettledCharacters = 0;

  // Parses it all, since a link may be defined far from its use.
  showWhole(text) {
    patch(this.node, nodesOf(parser.parse(text, {})));
  }

  showSoFar(text) {
    // Each with its ending, and numbered as the parser numbers them.
    const lines = text.slice(this.#numSettledCharacters).split(/(?<=\n|\r(?!\n))/);
    if (!lines.at(-1).endsWith("\n") && UNDECIDED_LINE.test(lines.at(-1))) lines.pop();
    const tokens = parser.parse(lines.join(""), {});
    patch(this.node, nodesOf(tokens), this.#numSettledBlocks);

    const blocks = tokens.filter((token) => token.level === 0 && token.nesting >= 0);
    if (blocks.length <= NUM_OPEN_BLOCKS) return;
    const [firstOpenLine] = blocks.at(-NUM_OPEN_BLOCKS).map;
    this.#numSettledBlocks += blocks.length - NUM_OPEN_BLOCKS;
    this.#numSettledCharacters += lines.slice(0, firstOpenLine).join("").length;
  }
}
