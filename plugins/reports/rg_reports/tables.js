// Tables that sort and filter. Only the rows scrolled to so far are in the document.
// Every text goes in as a text node, never as markup.

const ROWS_AT_ONCE = 100;
const MIN_ROWS_TO_FILTER = 8;

// Puts layer 2 before layer 10.
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

// Makes an HTML element. A child is an element or a text.
function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children);
  return made;
}

// "1,200", "-0.3 [-0.5, -0.1]" and "inf" all start with a number. NaN if the text does not.
function leadingNumber(text) {
  const plain = text
    .replace(/,(?=\d{3})/g, "")
    .replace("−", "-")
    .replace(/^(-?)inf$/, "$1Infinity");
  return parseFloat(plain);
}

// What a cell sorts by. In either direction numbers come first, then other texts, then blanks.
function sortKey(text) {
  const number = leadingNumber(text);
  let group = 0;
  if (text === "") {
    group = 2;
  } else if (Number.isNaN(number)) {
    group = 1;
  }
  return { group, number, text };
}

// `direction` is 1 for ascending, and -1 for descending.
function compareKeys(one, other, direction) {
  if (one.group !== other.group) {
    return one.group - other.group;
  }
  // The difference is NaN for texts and 0 for equal numbers. Either way the names decide.
  const difference = one.number - other.number || compareNames(one.text, other.text);
  return direction * difference;
}

// Whether a cell meets a comparison such as "<3". Of texts, only "=" can hold.
function meets(text, relation, bound) {
  const difference = leadingNumber(text) - Number(bound);
  if (Number.isNaN(difference)) {
    return relation === "=" && text.toLowerCase() === bound;
  }
  if (difference < 0) {
    return relation.includes("<");
  }
  if (difference > 0) {
    return relation.includes(">");
  }
  return relation.includes("=");
}

// A test of a row for each word of a filter. A word such as "alpha<3" or "block=7" compares one
// column. Any other word must occur somewhere in the row.
function parseFilter(filter, headings) {
  const columnNames = headings.map((heading) => heading.toLowerCase().replaceAll(" ", "_"));
  const joined = filter.toLowerCase().replace(/\s*([<>]=?|=)\s*/g, "$1"); // "a < 3" is one word
  const words = joined.split(/\s+/).filter((word) => word !== "");

  return words.map((word) => {
    const comparison = word.match(/^(?<name>.+?)(?<relation>[<>]=?|=)(?<bound>.+)$/)?.groups;
    const column = columnNames.indexOf(comparison?.name);
    if (column < 0) {
      return (row) => row.some((text) => text.toLowerCase().includes(word));
    }
    return (row) => meets(row[column], comparison.relation, comparison.bound);
  });
}

// A row is always known by its index in `rows`, whose order never changes.
class Table {
  constructor(root) {
    const data = JSON.parse(root.querySelector("script").textContent);
    this.headings = data.headings;
    this.numeric = data.numeric; // for each column
    this.rows = data.rows;

    this.sorted = this.rows.map((_, index) => index); // all rows, in the order shown
    this.matching = []; // those of them that pass the filter
    this.chosen = null;
    this.onchoose = null;

    this.body = root.querySelector("tbody");
    this.scroller = root.querySelector(".scroll");
    this.headers = [...root.querySelectorAll("th")];

    this.addFilter(root);
    this.addSortButtons();
    this.scroller.onscroll = () => this.extendNearEnd();
    this.refresh();
  }

  addFilter(root) {
    this.filter = element("input", {
      type: "search",
      ariaLabel: "Filter the rows",
      placeholder: this.filterHint(),
      oninput: () => this.refresh(),
    });
    this.count = element("span", { className: "quiet count", role: "status" });
    if (this.rows.length >= MIN_ROWS_TO_FILTER) {
      root.prepend(element("div", { className: "tools" }, this.filter, this.count));
    }
  }

  // Shows a comparison that works in this table, if it has a numeric column of one word.
  filterHint() {
    const comparable = this.headings.filter(
      (heading, column) => this.numeric[column] && /^\w+$/.test(heading),
    );
    if (comparable.length === 0) {
      return "Filter";
    }
    const example = this.headings.includes("alpha") ? "alpha" : comparable.at(-1);
    return `Filter: words, or ${example}<3`;
  }

  addSortButtons() {
    this.headers.forEach((header, column) => {
      header.replaceChildren(element("button", { title: "Sort" }, header.textContent));
      header.onclick = () => this.sort(column);
    });
  }

  // Ascending, or descending if the column is ascending already.
  sort(column) {
    const ascending = this.headers[column].ariaSort !== "ascending";
    for (const header of this.headers) {
      header.ariaSort = null;
    }
    this.headers[column].ariaSort = ascending ? "ascending" : "descending";

    const direction = ascending ? 1 : -1;
    const keys = this.rows.map((row) => sortKey(row[column]));
    this.sorted.sort((one, other) => compareKeys(keys[one], keys[other], direction));
    this.refresh();
  }

  // Applies the filter, and shows the first rows that pass it.
  refresh() {
    const tests = parseFilter(this.filter.value, this.headings);
    this.matching = this.sorted.filter((index) => tests.every((test) => test(this.rows[index])));

    const matching = this.matching.length.toLocaleString("en");
    const all = this.rows.length.toLocaleString("en");
    this.count.textContent = tests.length ? `${matching} of ${all} rows` : `${all} rows`;

    this.body.replaceChildren();
    this.scroller.scrollTop = 0;
    this.extend();

    const hidesChoice = this.onchoose && !this.matching.includes(this.chosen);
    if (hidesChoice && this.matching.length > 0) {
      this.choose(this.matching[0]);
    }
  }

  extendNearEnd() {
    const { scrollTop, clientHeight, scrollHeight } = this.scroller;
    if (scrollTop + 2 * clientHeight > scrollHeight) {
      this.extend();
    }
  }

  // Adds the next rows to the document.
  extend() {
    const shown = this.body.rows.length;
    const next = this.matching.slice(shown, shown + ROWS_AT_ONCE);
    this.body.append(...next.map((index) => this.rowElement(index)));
  }

  rowElement(index) {
    const cells = this.rows[index].map((text, column) =>
      element("td", { className: this.cellClass(text, column) }, text),
    );
    const row = element("tr", { ariaCurrent: index === this.chosen }, ...cells);
    row.onclick = () => {
      if (this.onchoose) {
        this.choose(index);
      }
    };
    return row;
  }

  cellClass(text, column) {
    if (this.numeric[column]) {
      return "number";
    }
    return text === "differs-from-null" ? "marked" : "";
  }

  // From now on, calls `onchoose(index)` for a row that is clicked or reached with the arrow keys.
  offerChoice(onchoose) {
    this.onchoose = onchoose;
    this.scroller.classList.add("choice");
    this.scroller.tabIndex = 0;
    this.scroller.onkeydown = (event) => this.moveChoice(event);
  }

  moveChoice(event) {
    if (event.key !== "ArrowDown" && event.key !== "ArrowUp") {
      return;
    }
    const move = event.key === "ArrowDown" ? 1 : -1;
    const position = this.matching.indexOf(this.chosen) + move;
    if (position < 0 || position >= this.matching.length) {
      return;
    }

    event.preventDefault();
    while (position >= this.body.rows.length) {
      this.extend();
    }
    this.choose(this.matching[position]);
    this.body.rows[position].scrollIntoView({ block: "nearest" });
  }

  choose(index) {
    this.chosen = index;
    for (const [position, row] of [...this.body.rows].entries()) {
      row.ariaCurrent = this.matching[position] === index;
    }
    this.onchoose(index);
  }
}

// By their elements. viewer.js looks up its own.
const tables = new Map();
for (const root of document.querySelectorAll(".table")) {
  tables.set(root, new Table(root));
}

// A link to a folded section opens it.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = () => document.querySelector(`${link.hash} > details`)?.setAttribute("open", "");
}
