// Explains each term where it appears. The meanings are in the page's glossary, from glossary.py.

const MAX_TIP_WIDTH = 360; // pixels
const TIP_MARGIN = 8;

// The form in which spellings are compared.
function plainSpelling(text) {
  return text.toLowerCase().replace(/[ _-]/g, " ");
}

// A term is { name, meaning, entry }, where `entry` is its element in the glossary.
const termsByWord = new Map();
const termsByHeading = new Map();
for (const entry of document.querySelectorAll("#glossary dl > div")) {
  const [name, meaning] = [...entry.children].map((child) => child.textContent);
  const term = { name, meaning, entry };
  for (const word of [name, ...JSON.parse(entry.dataset.words)]) {
    termsByWord.set(plainSpelling(word), term);
  }
  for (const heading of JSON.parse(entry.dataset.headings)) {
    termsByHeading.set(plainSpelling(heading), term);
  }
  entry.hidden = true; // until the page turns out to use it
}

// Longer spellings come first, so that "stable rank" is not read as something shorter.
const termSpellings = [...termsByWord.keys()]
  .sort((one, other) => other.length - one.length)
  .map((word) => literally(word).replaceAll(" ", "[ _-]"));
const TERM_PATTERN = new RegExp(`(?<![\\w.])(?:${termSpellings.join("|")})(?!\\w|\\.\\w)`, "gi");

function termsIn(text) {
  return [...text.matchAll(TERM_PATTERN)].map(([word]) => termsByWord.get(plainSpelling(word)));
}

function termsOfHeading(heading) {
  const term = termsByHeading.get(plainSpelling(heading));
  return term ? [term] : termsIn(heading);
}

const tip = element("div", { className: "tip", role: "tooltip", hidden: true });
document.body.append(tip);

// Shows a meaning under the link, and within the window.
function showTip(term, link) {
  const windowWidth = document.documentElement.clientWidth;
  const width = Math.min(MAX_TIP_WIDTH, windowWidth - 2 * TIP_MARGIN);
  const box = link.getBoundingClientRect();
  const left = Math.max(TIP_MARGIN, Math.min(box.left, windowWidth - width - TIP_MARGIN));

  tip.replaceChildren(element("b", {}, term.name), element("p", {}, term.meaning));
  tip.style.width = `${width}px`;
  tip.style.left = `${left + scrollX}px`;
  tip.style.top = `${box.bottom + scrollY + 4}px`;
  tip.hidden = false;
}

function hideTip() {
  tip.hidden = true;
}

document.addEventListener("click", hideTip);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    hideTip();
  }
});

// A link that shows the term's meaning on a hover, a tap or the Enter key.
function termLink(term, text) {
  term.entry.hidden = false;
  const link = element("a", { className: "term", href: "#glossary" }, text);
  link.onmouseenter = () => showTip(term, link);
  link.onmouseleave = hideTip;
  link.onclick = (event) => {
    event.preventDefault();
    event.stopPropagation();
    showTip(term, link);
  };
  return link;
}

// Marks the first use of each term in a paragraph.
function explainParagraph(paragraph) {
  const seen = new Set();
  linkMatches(paragraph, TERM_PATTERN, (word) => {
    const term = termsByWord.get(plainSpelling(word));
    if (seen.has(term)) {
      return null;
    }
    seen.add(term);
    return termLink(term, word);
  });
}

// A line of the terms in tables and plots, which have no room for an explanation of their own.
function termsLine(terms) {
  const distinct = [...new Set(terms)];
  const links = distinct.flatMap((term) => [" ", termLink(term, term.name)]);
  return element("p", { className: "terms", hidden: distinct.length === 0 }, "Terms:", ...links);
}
