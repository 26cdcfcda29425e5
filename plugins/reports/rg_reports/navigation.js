// Makes names into links and terms into explanations, and shows what the address asks for.

// A name, or "block 7". A name ends with a letter, a digit or a bracket, not with punctuation.
const NAME_PATTERN = /[Bb]lock \d+|[\p{L}\p{N}_](?:[\p{L}\p{N}_.,=/:+[\]-]*[\p{L}\p{N}_\]])?/gu;
// Words with none of these may be plain English, so they are not taken for a layer's name.
const MARK_OF_A_NAME = /[\d._]/;
// Nor is a number, as in "step 0", although nn.Sequential names its layers by numbers.
const LETTER = /\p{L}/u;
const ROWS_SEARCHED_FOR_TERMS = 500;

const otherPages = new Map(dataOf(document.getElementById("links")));

function tableIn(sectionId) {
  return tables.get(document.getElementById(sectionId));
}

// The table to which a name of this column leads: one with a viewer, or else the longest.
function homeOf(heading) {
  const candidates = [...tables.values()].filter((table) => table.headings.includes(heading));
  const viewer = candidates.find((table) => table.section.querySelector(".viewer"));
  const chooser = candidates.find((table) => table.onchoose);
  return viewer ?? chooser ?? candidates.sort((a, b) => b.rows.length - a.rows.length)[0];
}

// For each name, the { table, state } that shows it.
function findTargets() {
  const targets = new Map();
  const add = (table, heading, spellingsOf) => {
    const column = table?.headings.indexOf(heading) ?? -1;
    if (column < 0) {
      return;
    }
    for (const name of new Set(table.rows.map((row) => row[column]))) {
      for (const [spelling, value] of spellingsOf(name)) {
        const quoted = /\s/.test(value) ? `"${value}"` : value;
        const isChoice = heading === "matrix" && table.onchoose;
        const state = isChoice ? { matrix: value } : { filter: `${heading}=${quoted}` };
        targets.set(spelling, { table, state, heading });
      }
    }
  };

  const matrices = homeOf("matrix");
  const lastPart = (type) => type.split(/[. ]/).at(-1);
  add(matrices, "block", (block) => [[`block ${block}`, block], [`Block ${block}`, block]]);
  add(matrices, "type", (type) => [[lastPart(type), lastPart(type)], [type, type]]);

  // A name leads to its health if it has no spectrum, or if an alert is about it. A later target
  // replaces an earlier one.
  const spellings = (name) => [[name.replace(/\.weight$/, ""), name], [name, name]];
  const health = tableIn("health-by-layer");
  const alerted = new Set(tableIn("alerts")?.rows.flat());
  add(health, "matrix", spellings);
  add(matrices, "matrix", spellings);
  add(health, "matrix", (name) => (alerted.has(name) ? spellings(name) : []));

  add(tableIn("runs"), "arm", (arm) => [[arm, arm]]);
  targets.delete("");
  return targets;
}

const targets = findTargets();

// A link to a place on this page, which keeps what the reader has chosen in other tables.
function pointAt(link, changes) {
  link.href = addressWith(changes);
  link.onclick = () => {
    link.href = addressWith(changes);
    if (link.href === location.href) {
      showAddress(); // the browser reports no change
    }
  };
  return link;
}

// A link for a name, or null. A table does not link to itself.
function nameLink(name, ownTable = null) {
  if (otherPages.has(name)) {
    // The other page links back to wherever this one is, even if it has been moved or renamed.
    const back = new URLSearchParams({ from: location.pathname });
    return element("a", { href: `${otherPages.get(name)}#${back}` }, name);
  }
  const target = targets.get(name);
  if (!target || target.table === ownTable) {
    return null;
  }
  return pointAt(element("a", {}, name), target.table.addressOf(target.state));
}

function linkNames(paragraph) {
  linkMatches(paragraph, NAME_PATTERN, (name) => {
    const isLayer = ["matrix", "type"].includes(targets.get(name)?.heading);
    const looksLikeName = MARK_OF_A_NAME.test(name) && LETTER.test(name);
    return isLayer && !looksLikeName ? null : nameLink(name);
  });
}

// The terms in a table's headings, and in those cells that hold a verdict or the like.
function termsOfTable(table) {
  const cells = new Set(table.rows.slice(0, ROWS_SEARCHED_FOR_TERMS).flat());
  const ofCells = [...cells].map((cell) => termsByWord.get(plainSpelling(cell)));
  return [...table.headings.flatMap(termsOfHeading), ...ofCells.filter(Boolean)];
}

function termsOfPlots(root) {
  const pictures = [...root.querySelectorAll(":is(article, .panels) > figure > :is(img, svg)")];
  return pictures.flatMap((picture) => termsIn(titleOf(picture)));
}

function explainPage() {
  for (const paragraph of document.querySelectorAll(".note, .claim, section p.quiet")) {
    linkNames(paragraph);
    explainParagraph(paragraph);
  }
  for (const figure of document.querySelectorAll("article > figure")) {
    const terms = termsOfPlots(figure.parentElement);
    figure.querySelector(".save").prepend(termsLine(terms));
  }
  for (const section of document.querySelectorAll("section[id]")) {
    const terms = tables.has(section) ? termsOfTable(tables.get(section)) : [];
    const content = section.querySelector(".table, .panels");
    content?.before(termsLine([...terms, ...termsOfPlots(section)]));
  }
}

// The address gives only a path, so the link cannot lead to another site or run a script.
function linkBack(address) {
  if (address.get("from")) {
    const link = document.getElementById("parent");
    const target = new URL(location.href);
    target.pathname = address.get("from");
    target.pathname = target.pathname.replace(/^\/+/, "/"); // to Windows, "//name" is a host
    target.hash = "runs";
    Object.assign(link, { href: target, textContent: "← Back to the comparison", hidden: false });
  }
}

function showAddress() {
  const address = readAddress();
  const section = document.getElementById(address.get("section"));
  section?.querySelector("details")?.setAttribute("open", "");
  for (const table of tables.values()) {
    table.restoreState(address);
  }
  linkBack(address);
  section?.scrollIntoView();
}

for (const table of tables.values()) {
  // In a table with a viewer, a click anywhere in a row chooses that row.
  if (!table.onchoose) {
    table.linkFor = (text) => nameLink(text, table);
  }
}
for (const link of document.querySelectorAll("nav a")) {
  pointAt(link, { section: link.hash.slice(1) });
}
explainPage();
showAddress();
addEventListener("hashchange", showAddress);
// The pictures have their heights only now, which may have pushed the section down.
addEventListener("load", () => {
  document.getElementById(readAddress().get("section"))?.scrollIntoView();
});
