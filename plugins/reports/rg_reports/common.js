// What every other script uses. Every text goes into the page as a text node, never as markup.

// Makes an HTML element. A child is an element or a text.
function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children);
  return made;
}

// The data that the page holds for this element.
function dataOf(root) {
  return JSON.parse(root.querySelector(":scope > script").textContent);
}

// A regular expression's source that matches exactly this text.
function literally(text) {
  return text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
}

// Turns parts of an element's own text into links. `linkFor(text)` gives a link for a match of
// the pattern, or null to leave that match as it is.
function linkMatches(parent, pattern, linkFor) {
  const texts = [...parent.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
  for (const node of texts) {
    const parts = [];
    let done = 0;
    for (const match of node.data.matchAll(pattern)) {
      const link = linkFor(match[0]);
      if (link) {
        parts.push(node.data.slice(done, match.index), link);
        done = match.index + match[0].length;
      }
    }
    node.replaceWith(...parts, node.data.slice(done));
  }
}

// The page's address holds what the reader has chosen, as in
// "#section=matrices&matrices.filter=alpha<3&matrices.sort=-alpha&matrices.matrix=fc1.weight".
// A plain "#matrices" names a section, as it does without scripts.
function readAddress() {
  const fragment = location.hash.slice(1);
  const isPlain = fragment !== "" && !fragment.includes("=");
  return new URLSearchParams(isPlain ? `section=${fragment}` : fragment);
}

// The present address with these keys changed. An empty value removes its key.
function addressWith(changes) {
  const address = readAddress();
  for (const [key, value] of Object.entries(changes)) {
    if (value) {
      address.set(key, value);
    } else {
      address.delete(key);
    }
  }
  return `#${address}`;
}

// Changes the address without adding to the browser's history.
function updateAddress(changes) {
  try {
    history.replaceState(null, "", addressWith(changes));
  } catch {
    // A sandboxed frame, such as a tracker's, may refuse. The page works without an address.
  }
}
